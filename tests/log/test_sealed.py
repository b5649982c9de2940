"""Sealed values land with their record, open only as what it commits to, and can be erased."""

from contextlib import closing
from decimal import Decimal

import msgspec
import pytest

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Host, python_values
from maf_audit.evidence.identity import Gap, fingerprint
from maf_audit.evidence.record import decode, encode
from maf_audit.evidence.site import untraced
from maf_audit.log import sealed
from maf_audit.log.change import Change, Erase, HasRecord
from maf_audit.log.journal import Journal
from maf_audit.log.signing import Contradiction, Keys
from maf_audit.log.store import read_store
from tests.support.stores import bodies, records, write_lock

VALUES = {"recorded.iban": b'"DE89370400440532013000"', "recorded.amount": b"0.1000000000000000000001"}


@pytest.fixture
def journal(any_store):
    with closing(Journal(any_store, timeout=5)) as journal:
        yield journal


def denial(**facts):
    facts = Facts(**{"host": Host("host", user="anna"), "gaps": {}} | facts)
    return untraced(Event.TOOL_DENIED, facts, session_id="s-1")


def test_a_copy_of_a_record_keeps_every_digit():
    texts = {"a": b"12000.10", "b": b"123456789012345678901234567890", "c.d": b'[0.1,"0.1"]'}
    record = denial(recorded={name: msgspec.Raw(text) for name, text in texts.items()})
    copy = decode(msgspec.json.encode(decode(encode(record))))
    assert copy == record
    assert repr(python_values(copy.data.recorded)) == repr(
        {"a": Decimal("12000.10"), "b": 123456789012345678901234567890, "c.d": [Decimal("0.1"), "0.1"]}
    )


async def test_values_are_read_from_a_store_and_a_journal_until_they_are_erased(journal, any_store):
    record, rows = sealed.seal(journal.keys, denial(), VALUES)
    journal.queue(Change([record], rows))
    opened = await sealed.read_sealed(journal.keys, journal, record)
    assert {name: opening.text for name, opening in opened.items()} == VALUES
    assert opened["recorded.amount"].value == Decimal("0.1000000000000000000001")
    assert b"DE89" not in b"".join([*bodies(any_store), *(row.body for row in rows)])

    await journal.write(Change(effects=[Erase(record.data.sealed["recorded.iban"])]))
    with read_store(any_store) as store:
        assert sealed.unseal(journal.keys, store, records(any_store)[0]) == opened | {"recorded.iban": None}


async def test_a_change_that_loses_stores_no_value(journal):
    record, rows = sealed.seal(journal.keys, denial(), VALUES)
    assert not await journal.write(Change([record], rows, [HasRecord("no such record")]))
    assert await sealed.read_sealed(journal.keys, journal, record, "recorded.iban") == {"recorded.iban": None}


@pytest.mark.parametrize("tampering", ["another value", "another record", "garbage"])
async def test_a_row_that_was_changed_is_a_contradiction(journal, any_store, tampering):
    record, rows = sealed.seal(journal.keys, denial(), VALUES)
    await journal.write(Change([record], rows))
    body = {
        "another value": rows[1].body,
        "another record": rows[0].body.replace(record.id.encode(), denial().id.encode()),
        "garbage": b"\x00",
    }[tampering]
    with write_lock(any_store) as database:
        database.execute("UPDATE maf_audit_sealed SET body = ? WHERE key = ?", (body, rows[0].key))
    with pytest.raises(Contradiction, match=r"recorded\.iban"):
        await sealed.read_sealed(journal.keys, journal, record)


def test_a_row_names_its_user_and_session_by_keyed_digests_even_if_the_record_could_not():
    keys, name = Keys.generate(), "anna\n"
    unfit = denial(host=None, gaps={"host.user": Gap("not_printable_ascii", fingerprint(name))})
    row = sealed.seal(keys, unfit, VALUES)[1][0]
    assert row.user_digest == sealed.subject_digest(keys, "user", name)
    assert row.session_digest == sealed.subject_digest(keys, "session", "s-1")
    assert row.user_digest != sealed.subject_digest(Keys.generate(), "user", name)
