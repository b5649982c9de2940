"""The requests that wait, and those that are settled."""

import asyncio
from math import ceil
from typing import TYPE_CHECKING

from starlette.responses import RedirectResponse, Response

from maf_audit.inbox.fate import CallEnding, fates
from maf_audit.inbox.pages import Pages, Visit
from maf_audit.inbox.view import MAX_FILTER, View
from maf_audit.log.signing import Keys
from maf_audit.log.store import Store
from maf_audit.state.approvals import browsing
from maf_audit.state.approvals.listing import ApprovalRequest

if TYPE_CHECKING:
    from maf_audit.governance import Governance

PAGE = 25


class Lists:
    def __init__(self, governance: "Governance", pages: Pages) -> None:
        self._read = governance._services.expiry.read
        self._pages = pages

    async def waiting(self, visit: Visit) -> Response:
        return await self._show(View.of(visit, is_history=False))

    async def history(self, visit: Visit) -> Response:
        return await self._show(View.of(visit, is_history=True))

    async def next(self, visit: Visit) -> Response:
        """Leads to the next request that this person can approve, or with none left, back to the list."""
        view = View.of(visit, is_history=False)

        def is_theirs(request: ApprovalRequest) -> bool:
            return request._refuses(visit.voter) is None

        browse = view.browse(after=visit.http.query_params.get("past"))
        found = await asyncio.to_thread(self._read, browsing.next_request, browse, is_theirs)
        return RedirectResponse(view.request(found.id) if found else view.address, 303)

    async def _show(self, view: View) -> Response:
        browse = view.browse()

        def read(store: Store, keys: Keys) -> tuple[browsing.Sheet, dict[str, CallEnding]]:
            sheet = browsing.sheet(store, keys, browse, PAGE)
            return sheet, fates(store, [request for _, request in sheet.rows])

        sheet, known = await asyncio.to_thread(self._read, read)
        earlier_pages = ceil(sheet.earlier / PAGE)
        return await self._pages.render(
            view.visit,
            "list.html",
            section=view.section,
            source=None if browse.matcher else view.address,  # a search is too much work to repeat unasked
            view=view,
            sheet=sheet,
            fates=known,
            page=earlier_pages + 1,
            pages=earlier_pages + ceil((sheet.total - sheet.earlier) / PAGE),
            MAX_FILTER=MAX_FILTER,
        )
