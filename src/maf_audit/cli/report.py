"""`maf-audit report`: one HTML page for an auditor. It holds no script and fetches nothing."""

from collections import Counter
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maf_audit.cli.app import CHECK_FAILED, LogOption, app, fail, plain
from maf_audit.cli.progress import progress
from maf_audit.cli.reading import SessionOption, SinceOption, UntilOption, query
from maf_audit.evidence.errors import needs_extra
from maf_audit.evidence.record import now
from maf_audit.log.source import Query, Source
from maf_audit.review import phrases, timeline
from maf_audit.review.calls import OUTCOMES, Call
from maf_audit.review.labels import labels
from maf_audit.review.steps import find_steps
from maf_audit.review.story import Run, Story, TooLong, tell_with_subagents

if TYPE_CHECKING:
    import jinja2


@app.command()
def report(
    log: LogOption = None,
    session: SessionOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
    checkpoint: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A checkpoint kept elsewhere, as for verify.")
    ] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="The verifier key, as for verify.")] = None,
) -> None:
    """Write an HTML page about a session or a time range."""
    from maf_audit.review.proof_file import Proof
    from maf_audit.review.published import read_checkpoints, read_key
    from maf_audit.review.sources import open_source
    from maf_audit.review.verify import verify

    if output.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot overwrite a log or a key
        fail("--output must end in .html.")
    template, wanted = _template(), query(since, until, session)
    checkpoints = [one for location in checkpoint or () for one in read_checkpoints(location)]
    verifier = read_key(key) if key else None
    with open_source(log) as source:
        if isinstance(source, Proof):
            fail(f"{source.name} is a proof of one call. Read it with `maf-audit verify`.")
        try:
            story = tell_with_subagents(source, wanted)
        except TooLong as error:
            fail(f"{error} Narrow them with --session, --since or --until.")
        verification = verify(
            source,
            checkpoints=checkpoints,
            key=verifier,
            watch=lambda entries: progress(entries, "Verifying"),
        )
        # If the log fails, what is missing may be just what was asked for.
        if not story.matches and verification.ok:
            fail(f"No record in {source.name} matches. See `maf-audit list`.", CHECK_FAILED)
        policies = _policies(source, story)
    page = template.render(
        story=story,
        verification=verification,
        wanted=wanted,
        policies=policies,
        chart=timeline.timeline(story),
        outcomes=Counter(call.outcome for call in story.calls),
        made=now(),
    )
    output.write_text(page, encoding="utf-8")
    print(f"Wrote {plain(output)}. Calls: {len(story.calls):,}. Verification: {verification.verdict}.")
    if not verification.ok:
        raise typer.Exit(CHECK_FAILED)


def _policies(source: Source, story: Story) -> dict[str, str]:
    """The text of each version of the rules that decided something here."""
    parts: list[Call | Run] = [*story.calls, *story.runs]
    steps = (step for part in parts for step in part.steps)
    used = {step.record.data.decision.policy_version for step in steps if step.record.data.decision}
    loaded = (step.record.data.policy for step in find_steps(source, Query(equal={"event": "policy.loaded"})))
    return {policy.version: policy.text for policy in loaded if policy and policy.version in used}


def _template() -> "jinja2.Template":
    with needs_extra("report"):
        import jinja2

    files = resources.files("maf_audit.cli") / "page"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files / name).read_text(encoding="utf-8")),
        autoescape=True,
        # Escaping stops markup. This spells out what could hide or reorder text, such as U+202E.
        finalize=lambda value: value if hasattr(value, "__html__") else plain(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"clock": phrases.clock, "number": "{:,}".format}
    environment.globals |= {"phrases": phrases, "timeline": timeline, "labels": labels, "OUTCOMES": OUTCOMES}
    return environment.get_template("report.html")
