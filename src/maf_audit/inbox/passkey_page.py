"""The page on which people add and withdraw their passkeys."""

import ipaddress
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response

from maf_audit.evidence import assertion as passkeys
from maf_audit.evidence.errors import ApprovalError
from maf_audit.evidence.events import Event
from maf_audit.evidence.identity import is_persons_name
from maf_audit.evidence.record import Record
from maf_audit.inbox import ceremonies
from maf_audit.inbox.guards import origin_of
from maf_audit.inbox.pages import Pages, Visit
from maf_audit.inbox.sign_in import Approver
from maf_audit.inbox.view import View
from maf_audit.state import passkeys as enrolment
from maf_audit.state.commit import commit

if TYPE_CHECKING:
    from maf_audit.governance import Governance


class PasskeyPage:
    def __init__(self, governance: "Governance", pages: Pages) -> None:
        self._log = governance.audit._journal
        self._state = governance._services.log
        self._pages = pages

    async def show(self, visit: Visit) -> Response:
        records = await self.keys_of(visit.me)
        keys, site = enrolment.keys_in(records).values(), origin_of(visit.http)
        return await self._pages.render(
            visit,
            "passkeys.html",
            section="/passkeys",
            keys=[record for record in records if record.event == Event.KEY_ENROLLED],
            withdrawals=enrolment.withdrawals_in(records),
            has_key=bool(keys),
            max_name=enrolment.MAX_NAME,
            options=ceremonies.to_enrol(site, self._log.origin, visit.me, keys, visit.token),
            came_from=_return_address(visit),
            at_ip_address=at_ip_address(visit),
        )

    async def enrol(self, visit: Visit) -> Response:
        me, challenge = visit.me, ceremonies.enrolment_challenge(visit.form["csrf"])
        response = visit.form.get("passkey", "")
        key = passkeys.read_registration(response, challenge, origin_of(visit.http), me.name, me.tenant)
        if key is None:
            raise HTTPException(400, "That is no new passkey that verified its user. Nothing was recorded.")
        name = " ".join(visit.form.get("name", "").split()) or None
        if name and (len(name) > enrolment.MAX_NAME or not is_persons_name(name)):
            limit = f"{enrolment.MAX_NAME} printable characters at most"
            raise HTTPException(400, f"A passkey's name may have {limit}. Nothing was recorded.")
        key = replace(key, name=name, account=me.account, issuer=me._issuer)
        try:
            self._log.admit()
            await commit(self._state, partial(enrolment.enrol, key=key))
        except ApprovalError as error:
            raise HTTPException(409, str(error)) from None
        return RedirectResponse(_return_address(visit) or f"{visit.root}/passkeys", 303)

    async def withdraw(self, visit: Visit) -> Response:
        own = {record.id: record.data.passkey for record in await self.keys_of(visit.me)}
        key = own.get(visit.form.get("key", ""))
        if key is None:
            raise HTTPException(404, "You have no such passkey.")
        self._log.admit()
        await commit(self._state, partial(enrolment.withdraw, key=key, actor=visit.me.name))
        return RedirectResponse(f"{visit.root}/passkeys", 303)

    async def keys_of(self, me: Approver) -> list[Record]:
        plan = partial(
            enrolment.enrolled, approver=me.name, tenant=me.tenant, account=me.account, issuer=me._issuer
        )
        return await commit(self._state, plan)


def at_ip_address(visit: Visit) -> bool:
    """Browsers offer passkeys only to a site that has a name."""
    try:
        ipaddress.ip_address(urlsplit(origin_of(visit.http)).hostname or "")
    except ValueError:
        return False
    return True


def _return_address(visit: Visit) -> str | None:
    """The page of the request for which they want a key."""
    request_id = visit.http.query_params.get("request")
    if not request_id:
        return None
    return View.around(visit).request(request_id)
