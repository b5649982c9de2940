"""`maf-audit inbox`: the approvers' page, on a server of its own."""

import os
import tempfile
import threading
import webbrowser
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from maf_audit.cli.app import KeyFileOption, LogOption, app, fail, plain, warn

_SECRET = "MAF_AUDIT_OIDC_SECRET"


def _option(metavar: str, text: str) -> object:
    return typer.Option(metavar=metavar, help=text)


@app.command()
def inbox(
    log: LogOption = None,
    key_file: KeyFileOption = None,
    approver: Annotated[str | None, _option("NAME", "Print a link that signs in this person.")] = None,
    role: Annotated[list[str] | None, _option("NAME", "A role of --approver. Repeatable.")] = None,
    tenant: Annotated[str | None, _option("NAME", "The tenant of --approver.")] = None,
    issuer: Annotated[str | None, _option("URL", "Sign people in at this OpenID provider.")] = None,
    client_id: Annotated[str | None, _option("ID", f"Our ID there. The secret is {_SECRET}.")] = None,
    name_claim: Annotated[str, _option("NAME", "The claim with a person's name.")] = "preferred_username",
    roles_claim: Annotated[str, _option("NAME", "The claim with their roles.")] = "roles",
    tenant_claim: Annotated[str, _option("NAME", "The claim with their tenant, or '' for none.")] = "tid",
    url: Annotated[str | None, _option("ADDRESS", "Where browsers reach it. Default: localhost.")] = None,
    host: Annotated[str, _option("ADDRESS", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8321,
    trace_url: Annotated[str | None, _option("URL", "A trace's page, with {trace_id} in it.")] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Run a demo agent, on a throwaway log.")] = False,
    open_it: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
) -> None:
    """Serve the page on which people approve and reject requests."""
    # These load MAF and the web stack, and name the extra if that is missing.
    from maf_audit import AuditLog, Governance, Rules
    from maf_audit.export.live_spans import sending_spans
    from maf_audit.inbox import OIDC, Approver, create_app, server
    from maf_audit.inbox import demo as claims
    from maf_audit.inbox.guards import LOOPBACK
    from maf_audit.inbox.sign_in import Links

    if [approver is not None, issuer is not None, demo].count(True) != 1:
        fail("The inbox never serves without a sign-in. Give one of --approver, --issuer and --demo.")
    if (role or tenant is not None) and approver is None:
        fail("--role and --tenant go with --approver.")
    if (issuer is None) != (client_id is None):
        fail("--issuer and --client-id go together.")
    if host not in LOOPBACK and not (issuer and url):
        fail("A link signs in on loopback only. To serve other machines, give --issuer and --url.")
    if url and urlsplit(url).path.strip("/"):
        fail("--url may have no path. To serve the inbox under one, mount `create_app` in an application.")
    if demo and (log or key_file):
        fail("--demo makes its own log, so that made-up payments never get into a real one.")

    with ExitStack() as stack:
        if demo:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="maf-audit-demo-")))
            log, key_file = str(folder / "audit.db"), folder / "audit.keys"
        provider = stack.enter_context(sending_spans(warn))
        audit = stack.enter_context(AuditLog(log, key_file=key_file, create=demo))
        governance = stack.enter_context(
            Governance(Rules(claims.POLICY) if demo else None, audit, inbox=demo, tracer_provider=provider)
        )
        try:
            sign_in: OIDC | Links
            if issuer is not None and client_id is not None:
                names = {"name_claim": name_claim, "roles_claim": roles_claim}
                secret = os.environ.get(_SECRET)
                sign_in = OIDC(issuer, client_id, secret, tenant_claim=tenant_claim or None, **names)
            elif approver is not None:
                sign_in = Links(Approver(approver, role or (), tenant))
            else:
                sign_in = Links(*claims.PEOPLE)
            page = create_app(governance, sign_in, url=url, trace_url=trace_url)
        except ValueError as error:
            fail(f"{error}.")
        listener = stack.enter_context(server.listen(host, port))
        # By name, since a passkey cannot belong to an IP address.
        home = (url or f"http://localhost:{listener.getsockname()[1]}").rstrip("/")
        tokens = {}
        if isinstance(sign_in, Links):
            tokens = sign_in.tokens
        links = {f"{home}/sign-in?token={token}": person.name for token, person in tokens.items()}
        say = partial(print, flush=True)
        say(plain(f"The inbox is at {home}/ until Ctrl-C."))
        for link, name in links.items():
            say(plain(f"Sign in as {name}: {link}"))
        if demo:
            say(plain(f"While it runs, try: maf-audit verify --log {log}"))
        if open_it:
            # On a thread, since a text browser would wait for a server that has not started.
            threading.Thread(target=webbrowser.open, args=[next(iter(links), home)], daemon=True).start()
        server.serve(page, listener, partial(claims.work, governance, say) if demo else None)
