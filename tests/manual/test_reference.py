"""The reference's tables list what the code has, no more and no less."""

import re
from pathlib import Path

import typer

from maf_audit.cli.app import app
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.record import Record
from maf_audit.review.calls import OUTCOMES

ROOT = Path(__file__).parents[2]


def table(page, first_heading):
    """The cells of each row, in the table whose first column has this heading."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    lines = text.split(f"\n| {first_heading} |")[1].split("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def code(cell):
    return re.findall(r"`([^`]+)`", cell)


def names(rows, column=0):
    return {name for row in rows for name in code(row[column])}


def commands(group, path=()):
    """Each command's name and options. A group counts only if it does something by itself."""
    for name, command in getattr(group, "commands", {}).items():
        if getattr(command, "invoke_without_command", True):
            options = {each.opts[0] for each in command.params if each.param_type_name == "option"}
            yield " ".join((*path, name)), options
        yield from commands(command, (*path, name))


def test_commands_and_their_options():
    listed = {
        re.match(r"[a-z -]+", code(name)[0])[0].strip(): set(re.findall(r"--[\w-]+", options))
        for name, _, options in table("reference/commands.md", "`maf-audit ...`")
    }

    common = {"--log", "--key-file"}  # described once, under the table
    assert listed == {name: options - common for name, options in commands(typer.main.get_command(app))}


def test_the_outcomes_of_a_call():
    assert names(table("reference/commands.md", "Outcome"), column=1) == set(OUTCOMES)


def test_the_fields_of_a_record():
    text = (ROOT / "docs/reference/records.md").read_text(encoding="utf-8")
    envelope, data = (
        " ".join(re.findall(r"^\|([^|]+)", text.split(f"## {heading}\n")[1].split("\n## ")[0], re.MULTILINE))
        for heading in ("Envelope", "Data")
    )

    assert set(code(envelope)) == set(Record.__struct_fields__)
    assert {name.partition(".")[0] for name in code(data)} == set(Facts.__struct_fields__)


def test_the_collectors_variables_and_their_defaults():
    configs = [ROOT / "collector-config" / name for name in ("collector.yaml", "s3.yaml", "tls.yaml")]
    read = re.findall(r"\$\{env:(\w+)(?::-(.*?))?\}", "".join(config.read_text() for config in configs))
    listed = {
        name: default.strip("`")
        for variables, default, _ in table("reference/export.md", "Variable")
        for name in code(variables)
    }

    assert listed == dict(read)
