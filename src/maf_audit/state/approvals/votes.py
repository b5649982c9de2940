"""Counting votes against a request's terms. Workers and `verify` share this."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from maf_audit.evidence.facts import Approval
from maf_audit.evidence.identity import person, require_name
from maf_audit.evidence.record import Record
from maf_audit.evidence.terms import Approvers, Terms
from maf_audit.state.approvals.refusals import Refusal


class Voter(NamedTuple):
    """Someone who answers, as the host asserts them."""

    name: str
    roles: tuple[str, ...] = ()
    account: str | None = None
    issuer: str | None = None

    @staticmethod
    def of(answer: Record) -> "Voter":
        approval = answer.data.approval or Approval()
        return Voter(approval.approver or "", approval.roles, approval.account, approval.issuer)

    def is_same_person(self, other: "Voter") -> bool:
        """By the name or the account, which a host may give as the name. An unknown issuer may be any."""
        if person(self.name) == person(other.name):
            return True
        if self.issuer and other.issuer and self.issuer != other.issuer:
            return False
        return any(self.goes_by(each) for each in (other.name, other.account) if each)

    def goes_by(self, user: str) -> bool:
        """A run may name its user by either."""
        return any(person(user) == person(each) for each in (self.name, self.account) if each)


class Tally(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A request's terms, and the votes that have counted.

    Different roles need different people. Terms with the same role, or with none, do not add up.
    """

    terms: Terms = ()
    requester: str | None = None
    votes: tuple[Voter, ...] = ()
    shares_voters: bool = False
    """The rule of records with `v` 1: someone with two roles counts for both."""

    @staticmethod
    def of(request: Record, votes: Iterable[Record] = ()) -> "Tally":
        terms = request.data.approval.approvers if request.data.approval else ()
        if terms:
            return Tally(terms, requester_of(request), tuple(map(Voter.of, votes)))
        return NO_TERMS

    def after(self, vote: Record) -> "Tally":
        return replace(self, votes=(*self.votes, Voter.of(vote)))

    def by_the_rules_of(self, record: Record) -> "Tally":
        if record.v == 1 and self.terms:
            return replace(self, shares_voters=True)
        return self

    @property
    def voters(self) -> tuple[str, ...]:
        return tuple(voter.name for voter in self.votes)

    @property
    def missing(self) -> Terms:
        """The terms that are not met, each with the count that it still needs."""
        seated = self._seated()
        missing = []
        for term in self.terms:
            votes = self.votes
            if term.role is not None and not self.shares_voters:
                votes = tuple(vote for vote, seat in seated.items() if seat.role == term.role)
            count = term.count - sum(self._fits(term, vote) for vote in votes)
            if count > 0:
                missing.append(replace(term, count=count))
        return tuple(missing)

    @property
    def still_needed(self) -> int:
        """The fewest votes that could meet the terms. One that names no role is met by the others' votes."""
        missing = self.missing
        for_anyone = (term.count for term in missing if term.role is None)
        return max([len(_seats(missing)), *for_anyone])

    @property
    def needs_passkey(self) -> bool:
        """If one term asks for a passkey, every answer needs one."""
        return any(each.passkey for each in self.terms)

    def named(self, roles: Collection[str]) -> tuple[str, ...]:
        """Those of `roles` that matter here. A person's other roles stay out of the evidence."""
        return tuple(dict.fromkeys(each.role for each in self.terms if each.role and each.role in roles))

    def counts(self, vote: Record) -> bool:
        """Whether an assertion is valid is for `passkeys` to say, before it is recorded and in `verify`."""
        voter = Voter.of(vote)
        if self.needs_passkey and not vote.data.assertion:
            return False
        return bool(self.terms and person(voter.name)) and not self.refuses(voter, approved=True)

    def refuses(self, voter: Voter, *, approved: bool) -> Refusal | None:
        """Why this person's answer would not count. Whoever said yes may still say no."""
        if not self.terms:
            return None
        if not any(each.role is None or each.role in voter.roles for each in self.terms):
            return Refusal.ROLE_REQUIRED
        if not any(self._fits(each, voter) for each in self.terms):
            return Refusal.OWN_REQUEST
        if not approved:
            return None
        if any(map(voter.is_same_person, self.votes)):
            return Refusal.ALREADY_VOTED
        with_vote = replace(self, votes=(*self.votes, voter))
        if with_vote.missing != self.missing:
            return None
        return Refusal.NOT_NEEDED

    def _seated(self) -> dict[Voter, Approvers]:
        """Gives each voter one seat at most, and fills as many seats as can be: a maximum matching."""
        seats = _seats(self.terms)
        taken: dict[Voter, int] = {}

        def fill(seat: int, asked: set[Voter]) -> bool:
            for voter in self.votes:
                if voter in asked or not self._fits(seats[seat], voter):
                    continue
                asked.add(voter)
                if voter not in taken or fill(taken[voter], asked):  # someone else takes their old seat
                    taken[voter] = seat
                    return True
            return False

        for seat in range(len(seats)):
            fill(seat, set())
        return {voter: seats[seat] for voter, seat in taken.items()}

    def _fits(self, wanted: Approvers, voter: Voter) -> bool:
        may_have_asked = self.requester is None or voter.goes_by(self.requester)
        return wanted.role in (None, *voter.roles) and not (wanted.not_requester and may_have_asked)


NO_TERMS = Tally()


def _seats(terms: Terms) -> list[Approvers]:
    """One for each person whom a role needs. Those that bar the requester come first."""
    seats: list[Approvers] = []
    for term in sorted(terms, key=lambda term: not term.not_requester):
        if term.role is not None:
            shared = sum(seat.role == term.role for seat in seats)
            seats += [term] * (term.count - shared)
    return seats


def requester_of(request: Record) -> str | None:
    facts = request.data
    return (facts.approval and facts.approval.requester) or (facts.host and facts.host.user) or None


def checked_voter(approver: str, roles: Iterable[str], account: str | None) -> Voter:
    """Raises TypeError or ValueError, with the cause."""
    if account is not None:
        account = require_name("account", account)
    return Voter(require_name("approver", approver), checked_roles(roles), account)


def checked_roles(roles: Iterable[str]) -> tuple[str, ...]:
    """One role as plain text is refused: "manager" is in "not-a-manager"."""
    listed = None
    if isinstance(roles, Iterable) and not isinstance(roles, str):
        listed = tuple(roles)
    if listed is None or not all(isinstance(role, str) for role in listed):
        raise TypeError('roles must be a list of names, such as ["manager"]')
    return listed
