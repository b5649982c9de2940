"""`maf-audit notify`: telling people that a request waits, and what became of it."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maf_audit.admin.revocation import expire_overdue
from maf_audit.cli.app import CHECK_FAILED, LogOption, app, fail, failing_on_contradiction, plain, query, warn
from maf_audit.cli.export import RetryOption
from maf_audit.evidence.record import Record
from maf_audit.evidence.words import count_text
from maf_audit.log.database import StoreError
from maf_audit.log.follow import default_cursor_file, keep_up
from maf_audit.log.text import read_text
from maf_audit.review.listing.feed import Feed
from maf_audit.review.tell.notices import MessageFormat, message

if TYPE_CHECKING:
    from maf_audit.export.webhook import Webhook

_SECRET = "MAF_AUDIT_WEBHOOK_SECRET"
_SECONDS_AFTER_A_REFUSAL = 60


@app.command()
def notify(
    url: Annotated[
        str, typer.Option("--url", metavar="URL", envvar="MAF_AUDIT_WEBHOOK_URL", help="Where to post.")
    ],
    log: LogOption = None,
    form: Annotated[MessageFormat, typer.Option("--format", case_sensitive=False)] = MessageFormat.JSON,
    inbox: Annotated[str | None, typer.Option(metavar="URL", help="The inbox, for links to it.")] = None,
    secret_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"The signing secret. Default: {_SECRET}.")
    ] = None,
    cursor: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where progress is kept. Default: a file beside the log."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Where a new cursor begins, such as 1h ago. Default: the log's start; for a chat, now.",
        ),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Post what is new, and stop.")] = False,
    retry_for: RetryOption = 15,
) -> None:
    """Post to a webhook when a request opens, is settled or expires."""
    from maf_audit.export.gauges import add_request_gauges, sending_gauges
    from maf_audit.export.webhook import SERVICES, Webhook, checked_url

    webhook = Webhook(url, SERVICES[form], _secrets(secret_file, form), retry_for if once else math.inf, warn)
    inbox = inbox and checked_url(inbox, "--inbox")
    cursor = cursor or default_cursor_file(log, "notify", webhook.url)
    with failing_on_contradiction():
        feed = Feed(log, query(since, None, None), cursor, f"notify {webhook.url}", warn)
        if feed.follower.is_new and since is None and form is not MessageFormat.JSON:
            feed.follower.skip_to(None)  # people would have to read the whole past
            warn("A new cursor for a chat begins now. For earlier requests too, give a new one --since.")
        notifier = _Notifier(feed, webhook, form, inbox)
        if once:
            notifier.catch_up()
        else:
            gauges = sending_gauges(lambda provider: add_request_gauges(provider, log), warn)
            with suppress(KeyboardInterrupt), gauges:
                warn(f"Posting to {webhook.name}, from record {notifier.feed.follower.cursor.size}.")
                keep_up(notifier.catch_up, warn)
    print(plain(f"Posted {count_text(notifier.posted, 'message')} to {webhook.name}."))
    if notifier.feed.met_damage:
        raise typer.Exit(CHECK_FAILED)
    if notifier.refused:
        fail(f"{webhook.name} refused {count_text(notifier.refused, 'message')}.")


def _secrets(file: Path | None, form: MessageFormat) -> list[bytes]:
    from maf_audit.export.webhook import read_secrets

    if file:
        return read_secrets(read_text(file, 4096), str(file))
    text = os.environ.get(_SECRET)
    if text:
        return read_secrets(text, _SECRET)
    if form is MessageFormat.JSON:  # Slack and Teams check no signature
        fail(f'Messages are signed: set {_SECRET}, for example to "whsec_$(openssl rand -base64 32)".')
    return []


class _Notifier:
    def __init__(self, feed: Feed, webhook: "Webhook", form: MessageFormat, inbox: str | None) -> None:
        self.feed = feed
        self.posted = self.refused = 0
        self._webhook, self._form, self._inbox = webhook, form, inbox
        self._failed_at: float | None = None

    def catch_up(self) -> None:
        self._expire()
        for page in self.feed.pages():
            for step in page:
                body = message(step.record, self._form, self._inbox)
                if body:
                    self._post(step.record, body)
                    self.feed.acknowledge(step)

    def _post(self, record: Record, body: bytes) -> None:
        from maf_audit.export.webhook import Undeliverable

        try:
            self._webhook.post(f"msg_{record.id}", body, f"{record.event} {record.id}")
            self.posted += 1
        except Undeliverable as refusal:
            self.refused += 1
            warn(f"{refusal}. That message is given up.")

    def _expire(self) -> None:
        """With only a reader's rights, it can still tell of all that workers record."""
        if self._failed_at is None or time.monotonic() > self._failed_at + _SECONDS_AFTER_A_REFUSAL:
            try:
                expire_overdue(self.feed.follower.location)
            except StoreError as error:
                if self._failed_at is None:
                    warn(f"An expiry is posted only once it is recorded, here or by a worker: {error}")
                self._failed_at = time.monotonic()
