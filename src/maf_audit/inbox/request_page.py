"""One request: reading it, and answering it."""

import asyncio
import json
from typing import TYPE_CHECKING, Any

from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, RedirectResponse, Response

from maf_audit.evidence import assertion as passkeys
from maf_audit.evidence.errors import ApprovalError
from maf_audit.inbox import ceremonies, words
from maf_audit.inbox.fate import CallEnding, Obstacles, fates, obstacles
from maf_audit.inbox.guards import origin_of
from maf_audit.inbox.pages import Pages, Visit
from maf_audit.inbox.passkey_page import PasskeyPage, at_ip_address
from maf_audit.inbox.text import spelt_out
from maf_audit.inbox.view import View
from maf_audit.log.store import Store
from maf_audit.state import passkeys as enrolment
from maf_audit.state.approvals.listing import ApprovalRequest
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.table import State

if TYPE_CHECKING:
    from maf_audit.governance import Governance


class RequestPage:
    def __init__(self, governance: "Governance", pages: Pages, keys: PasskeyPage) -> None:
        self._governance = governance
        self._log = governance.audit._journal
        self._pages = pages
        self._keys = keys

    async def show(self, visit: Visit) -> Response:
        found = await self.find(visit)
        if "whole" in visit.http.query_params and found.arguments is not None:
            return PlainTextResponse(await asyncio.to_thread(_as_text, found.arguments))
        return await self._show(visit, found)

    async def answer(self, visit: Visit) -> Response:
        found, view = await self.find(visit), View.around(visit)
        verdict, reason = (
            visit.form.get("verdict"),
            visit.form.get("reason", "").replace("\r\n", "\n").strip(),
        )
        if verdict not in ("approve", "reject"):
            return await self._show(visit, found, "Choose Approve or Reject.", 400)
        if verdict == "reject" and not reason:
            return await self._show(visit, found, "Give a reason for the rejection.", 400)

        approved, refusal = verdict == "approve", None
        if not _is_on_record(visit, found, reason, approved=approved):
            try:
                refusal = await self.record(visit, reason, approved=approved)
            except ValueError as error:
                return await self._show(visit, found, f"The {error}.", 400)
            found = await self.find(visit)
        # The record has the last word: a second click is no failure, and a no that came too late no success.
        if _is_on_record(visit, found, reason, approved=approved):
            return RedirectResponse(view.request(found.id), 303)
        return await self._show(visit, found, _why_not_counted(visit, found, refusal, approved=approved), 409)

    async def record(
        self, visit: Visit, reason: str, *, approved: bool, arguments: dict[str, Any] | None = None
    ) -> Refusal | None:
        # The ID in the address, not `found.id`: if the agent has asked again, the new request was not seen.
        seen, me, response = visit.http.path_params["id"], visit.me, visit.form.get("passkey") or None
        try:
            with self._governance.scope(tenant=me.tenant):
                await self._governance._answer(
                    seen, visit.voter, reason, approved=approved, passkey=response, arguments=arguments
                )
        except ApprovalError as error:
            return Refusal(error.reason)
        return None

    async def find(self, visit: Visit) -> ApprovalRequest:
        found = await self._governance.request(visit.http.path_params["id"], tenant=visit.me.tenant or "")
        if found and (found.is_for(visit.me.roles) or visit.asked(found)):
            return found
        # One answer, so that IDs cannot be probed.
        raise HTTPException(404, "There is no such request, or it is not for your roles or your tenant.")

    async def _show(
        self, visit: Visit, found: ApprovalRequest, problem: str | None = None, status: int = 200
    ) -> Response:
        def read(store: Store) -> tuple[CallEnding | None, Obstacles]:
            return fates(store, [found]).get(found.id), obstacles(
                store, self._governance._services, found._row
            )

        view = View.around(visit)
        fate, stopped_by = await asyncio.to_thread(self._log.query, read)
        return await self._pages.render(
            visit,
            "request.html",
            status,
            section=view.section,
            source=view.request(found.id),
            view=view,
            request=found,
            trace_id=found._row.asked.trace_id,  # if no tracer saw it, `ship` makes the trace under this ID
            kept_until=found._row.keeps_call_until,
            my_vote=visit.last_vote_on(found),
            yes_refused=found._refuses(visit.voter),
            no_refused=found._refuses(visit.voter, approved=False),
            signing=await self._signing(visit, found),
            at_ip_address=at_ip_address(visit),
            fate=fate,
            obstacles=stopped_by,
            problem=problem,
            typed=visit.form.get("reason", ""),
        )

    async def _signing(self, visit: Visit, found: ApprovalRequest) -> dict[bool, str | None]:
        """What the browser needs to sign a yes, and a no."""
        signing: dict[bool, str | None] = {True: None, False: None}
        if found.state is State.PENDING and words.needs_passkey(found):
            keys = enrolment.keys_in(await self._keys.keys_of(visit.me)).values()
            vote = found._row.answered_by(visit.voter)
            for approved in signing:
                challenge = passkeys.challenge(self._log.origin, vote, approved=approved)
                signing[approved] = ceremonies.to_sign(origin_of(visit.http), challenge, keys)
        return signing


def _as_text(arguments: object) -> str:
    return spelt_out(json.dumps(arguments, indent=2, ensure_ascii=False))


def _is_on_record(visit: Visit, found: ApprovalRequest, reason: str, *, approved: bool) -> bool:
    mine = visit.last_vote_on(found)
    seen = visit.http.path_params["id"]
    is_no_to_first_version = not approved and seen == found._row.terms.request_id
    if mine is None or not (seen == found.id or is_no_to_first_version):
        return False
    return mine.approved == approved and reason in ("", mine.reason)


def _why_not_counted(visit: Visit, found: ApprovalRequest, refusal: Refusal | None, *, approved: bool) -> str:
    refusal = refusal or found._refuses(visit.voter, approved=approved) or Refusal.STALE
    mine = visit.last_vote_on(found)
    if mine and mine.approved == approved and refusal is not Refusal.STALE:
        return "You had given that answer already. It stands, without this reason."
    is_late = found.state is not State.PENDING and refusal is not Refusal.ROLE_REQUIRED
    return "It came too late. " * is_late + words.refusal_text(refusal)
