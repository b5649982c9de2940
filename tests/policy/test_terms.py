"""Who must approve: as a rule or a function says it, and as votes are counted."""

from datetime import timedelta
from itertools import combinations, permutations, product

import pytest
from msgspec.structs import replace

from maf_audit import Decision, PolicyError, Rules, ToolCall, combine
from maf_audit.evidence.identity import person
from maf_audit.evidence.terms import Approvers, asks_no_more, joined
from maf_audit.state.approvals.votes import Tally, Voter
from tests.support.cli import maf_audit

CALL = ToolCall(tool="pay", arguments={})


def rules(*lines, decision="require_approval"):
    head = ["default: deny", "rules:", "  - id: r", "    tools: pay", f"    decision: {decision}"]
    return Rules("\n".join(head + [f"    {line}" for line in lines]), "p.yaml")


def test_a_rule_and_a_function_say_the_same():
    rule = rules("approvers: {role: manager, count: 2, not_requester: True, passkey: false}", "expires: 4h")
    approvers = {"role": "manager", "count": 2, "not_requester": True}
    assert rule(CALL) == Decision.require_approval(
        "Rule r needs approval", rule="r", approvers=approvers, expires=timedelta(hours=4)
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("approvers: manager", "must be a map"),
        ("approvers: {}", "must be a map"),
        ("approvers: []", "must be a map"),
        ("approvers: {roles: manager}", "Did you mean role"),
        ("approvers: {role: [a, b]}", "role is one name"),
        ("approvers: {count: 0}", "from 1 to 20"),
        ("approvers: {count: two}", "from 1 to 20"),
        ("approvers: {not_requester: yes}", "true or false"),
        ("expires: 4", "a unit"),
        ("expires: 0s", "above zero"),
        ("expires: 999999999d", "ten years"),
    ],
)
def test_bad_terms_are_refused_with_their_line(line, message):
    with pytest.raises(PolicyError, match=f"p.yaml:6: .*{message}"):
        rules(line)


def test_policy_check_prints_the_terms(tmp_path):
    (path := tmp_path / "p.yaml").write_text(rules("approvers: {role: legal, count: 2}", "expires: 4h").text)
    printed = maf_audit("policy", "check", path, "--tool", "pay").out
    assert "needs      2 people with the role legal\nexpires    after 4:00:00\n" in printed


def test_terms_go_only_with_a_request():
    with pytest.raises(PolicyError, match="goes only with decision: require_approval"):
        rules("expires: 4h", decision="allow")
    with pytest.raises(ValueError, match="only with require_approval"):
        Decision("allow", approvers=(Approvers(),))


@pytest.mark.parametrize(
    "approvers", ["manager", {"roles": "a"}, {"count": True}, {"role": ""}, {"not_requester": 1}]
)
def test_a_function_cannot_give_bad_terms(approvers):
    with pytest.raises((TypeError, ValueError)):
        Decision.require_approval("Review", approvers=approvers)


def test_a_combination_keeps_all_terms_and_the_shortest_time():
    members = [
        rules(),
        rules("approvers: [{role: legal}, {role: manager}]", "expires: 2d"),
        rules("approvers: {role: manager, count: 2}", "expires: 30m"),
    ]
    decision = combine(*members)(CALL)
    assert decision.approvers == (Approvers("legal"), Approvers("manager", 2))
    assert decision.expires == timedelta(minutes=30)


@pytest.mark.parametrize(
    "names",
    [
        ("Zoë", "ZOE\u0308"),
        ("Straße", "STRASSE"),
        ("mia", "\uff2dia"),
        ("a b", " a\u00a0 b"),
        ("mia", "mi\u200da\ufe0f"),
        ("mia", "mia\u2800"),
        ("Y\u0131lmaz", "YILMAZ"),
        ("ipek", "\u0130PEK"),
    ],
)
def test_spellings_of_one_name_are_one_person(names):
    assert person(names[0]) == person(names[1]) != person("Zoe")


def test_terms_that_ask_no_more_are_met_by_whatever_meets_the_others():
    people = [Voter("anna", ("a",)), Voter("mia", ("a",)), Voter("max", ("a", "b")), Voter("moe")]
    ballots = [votes for size in range(5) for votes in combinations(people, size)]
    every = [Approvers(*fields) for fields in product([None, "a", "b"], [1, 2], [False, True])]

    def met_by(*terms):
        return {votes for votes in ballots if not replace(Tally(terms, "anna"), votes=votes).missing}

    for one, other in product(every, every):
        if {one.role, other.role} == {"a", "b"}:  # different roles need different people
            assert met_by(*joined([one], [other])) <= met_by(one) & met_by(other)
        else:
            assert met_by(*joined([one], [other])) == met_by(one) & met_by(other)
        assert not asks_no_more([one], [other]) or met_by(other) <= met_by(one)
    assert asks_no_more([Approvers()], [Approvers("a", 2, True)]) and not asks_no_more([Approvers()], [])


def test_roles_are_met_exactly_when_different_people_can_fill_them():
    people = list(map(Voter, ["anna", "mia", "max", "moe"], map(tuple, ["ab", "a", "abc", "bc"])))
    for counts, barred in product(product([0, 1, 2], repeat=3), [False, True]):
        terms = tuple(
            Approvers(role, n, barred and role == "a") for role, n in zip("abc", counts, strict=True) if n
        )
        seats = [term for term in terms for _ in range(term.count)]

        def fits(voter, seat):
            return seat.role in voter[1] and not (seat.not_requester and voter[0] == "anna")

        for votes in (votes for size in range(5) for votes in permutations(people, size)):
            can_fill = any(all(map(fits, order, seats)) for order in permutations(votes, len(seats)))
            assert (not Tally(terms, "anna", votes).missing) == can_fill
