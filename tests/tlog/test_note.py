"""Signed notes and verifier keys. tests/review/check/test_go.py holds them to another implementation."""

from dataclasses import replace

import pytest

from maf_audit.tlog.note import Checkpoint, Signer, Verifier, b64

ORIGIN, ROOT = "example.com/log", bytes(range(32))
SIGNER, OTHER = Signer(ORIGIN, b"a" * 32), Signer(ORIGIN, b"b" * 32)
KEY = SIGNER.verifier
CHECKPOINT = Checkpoint.sign(ORIGIN, 7, ROOT, [SIGNER])
NOTE = str(CHECKPOINT)


def test_a_note_is_three_lines_a_blank_one_and_a_signature():
    *text, signature, end = NOTE.split("\n")
    assert (text, end) == ([ORIGIN, "7", b64(ROOT), ""], "")
    assert signature.startswith(f"\N{EM DASH} {ORIGIN} ")


@pytest.mark.parametrize("size", [0, 1, 10**18 - 1])
@pytest.mark.parametrize("extensions", [[], ["one", "zwei Grüße"]])
def test_a_note_is_read_back_as_it_was_signed(size, extensions):
    signed = Checkpoint.sign(ORIGIN, size, ROOT, [SIGNER, OTHER], *extensions)
    read = Checkpoint.parse(str(signed))
    assert (read, read.size, read.extensions) == (signed, size, extensions)
    assert read.signed_by(KEY) and read.signed_by(OTHER.verifier)


def test_another_key_of_the_same_name_did_not_sign():
    assert not CHECKPOINT.signed_by(OTHER.verifier)
    signature = KEY.key_id + OTHER.sign(CHECKPOINT.text)[1][4:]
    assert not replace(CHECKPOINT, signatures=((ORIGIN, signature),)).signed_by(KEY)


def test_a_key_speaks_only_for_the_log_that_it_is_named_after():
    assert not Checkpoint.sign("example.com/other", 7, ROOT, [SIGNER]).signed_by(KEY)


def test_a_witness_may_add_its_signature():
    _, signature = Signer("witness", b"c" * 32).sign(CHECKPOINT.text)
    assert Checkpoint.parse(f"{NOTE}— witness {b64(signature + bytes(8))}\n").signed_by(KEY)


def test_every_bit_of_the_signature_counts():
    [(name, signature)] = CHECKPOINT.signatures
    number = int.from_bytes(signature)
    flipped = [(number ^ 1 << bit).to_bytes(len(signature)) for bit in range(8 * len(signature))]
    for wrong in [*flipped, signature[:4], signature[:-1], signature + b"\0"]:
        assert not replace(CHECKPOINT, signatures=((name, wrong),)).signed_by(KEY)


@pytest.mark.parametrize(
    ("old", "new"), [("\n7\n", "\n8\n"), (b64(ROOT), b64(ROOT[::-1])), ("\n\n", "\nmore\n\n")]
)
def test_an_edited_text_is_not_signed(old, new):
    assert not Checkpoint.parse(NOTE.replace(old, new)).signed_by(KEY)


@pytest.mark.parametrize(
    "note",
    [
        "",
        CHECKPOINT.text,
        CHECKPOINT.text + "\n",
        NOTE + NOTE,
        NOTE + "trailing text\n",
        NOTE.replace("\n\n", "\n"),
        NOTE.replace("\n\n", "\n\n\n"),
        NOTE.replace("—", "-"),
        NOTE.replace(b64(ROOT), b64(ROOT[:31])),
        NOTE.replace(b64(ROOT), ROOT.hex()),
        NOTE[:-2],
        *(NOTE.replace("\n7\n", f"\n{size}\n") for size in ("07", "-7", "+7", "7 ", "\u0667", "", "9" * 19)),
        *(NOTE.replace("example", f"ex{char}ample", 1) for char in "\0\x1b\r\ud800"),
        NOTE.replace("— example", "— ex\x1bample"),
    ],
    ids=lambda note: "",
)
def test_what_the_specification_forbids_is_no_checkpoint(note):
    with pytest.raises(ValueError, match="not a checkpoint"):
        Checkpoint.parse(note)


def test_a_key_is_read_back():
    assert Verifier.parse(f"{KEY}\n") == KEY


@pytest.mark.parametrize(
    "text",
    [
        "",
        f"x{KEY}",
        f"{KEY}\n{KEY}",
        str(KEY)[:-1],
        str(KEY).replace(KEY.key_id.hex(), "00000000"),
        str(KEY).replace("example", "ex\ud800ample"),
        f"{ORIGIN}+{KEY.key_id.hex()}+{b64(bytes([2]) + KEY.public)}",
        str(Verifier("two words", KEY.public)),
    ],
    ids=lambda text: "",
)
def test_a_mistyped_key_or_another_algorithm_is_refused(text):
    with pytest.raises(ValueError, match="not an Ed25519 verifier key"):
        Verifier.parse(text)
