"""A list as its address describes it: which one, its filters and its page."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from urllib.parse import quote, urlencode
from zoneinfo import ZoneInfo

from starlette.exceptions import HTTPException

from maf_audit.evidence.stamps import timestamp
from maf_audit.inbox.pages import Visit
from maf_audit.inbox.values import matcher
from maf_audit.log.request_index import Position, Selection
from maf_audit.state.approvals import listing
from maf_audit.state.approvals.browsing import Browse

MAX_FILTER = 300

_FILTERS = ("q", "tool", "user")
_HISTORY_FILTERS = (*_FILTERS, "state", "by", "since", "until")
_OTHER_FIELDS = ("zone", "from", "after")
"""The reader's time zone, and the positions after which the search and the page start."""


@dataclass(frozen=True)
class View:
    """A request's page carries the fields in its own address, so the way back is to the same place."""

    visit: Visit
    is_history: bool
    fields: dict[str, str]

    @staticmethod
    def of(visit: Visit, *, is_history: bool) -> "View":
        names = (*(_HISTORY_FILTERS if is_history else _FILTERS), *_OTHER_FIELDS)
        typed = {name: visit.http.query_params.get(name, "").strip() for name in names}
        if any(len(value) > MAX_FILTER for value in typed.values()):
            raise HTTPException(400, f"A search or a filter may have {MAX_FILTER} characters at most.")
        return View(visit, is_history, {name: value for name, value in typed.items() if value})

    @staticmethod
    def around(visit: Visit) -> "View":
        """The list from which the reader came to this page."""
        return View.of(visit, is_history=visit.http.query_params.get("in") == "history")

    @property
    def section(self) -> str:
        if self.is_history:
            return "/history"
        return "/"

    @property
    def filters(self) -> dict[str, str]:
        return {name: value for name, value in self.fields.items() if name in _HISTORY_FILTERS}

    @property
    def zone(self) -> tzinfo:
        """In which the days of the filters begin. The page names it."""
        try:
            return ZoneInfo(self.fields.get("zone", ""))
        except (LookupError, ValueError, OSError):
            return UTC

    # Addresses.

    @property
    def address(self) -> str:
        return self._address(self.section, {})

    def page(self, after: Position | None) -> "View":
        return self._with("after", after)

    def searching_after(self, position: Position | None) -> "View":
        return self.page(None)._with("from", position)

    def request(self, request_id: str, **more: str) -> str:
        return self.beside(f"/requests/{quote(request_id, safe='')}", **more)

    def beside(self, path: str, **more: str) -> str:
        """Another page, from which `around` gives this view back."""
        return self._address(path, more | ({"in": "history"} if self.is_history else {}))

    def _address(self, path: str, more: dict[str, str]) -> str:
        query = urlencode(self.fields | more)
        return self.visit.root + path + (query and f"?{query}")

    def _with(self, name: str, position: Position | None) -> "View":
        fields = {other: value for other, value in self.fields.items() if other != name}
        return replace(self, fields=fields | ({name: listing.cursor_of(position)} if position else {}))

    # What to read.

    def browse(self, after: str | None = None) -> Browse:
        """From `after`, or else from where this page starts."""
        field = self.fields.get
        try:
            return Browse(
                self._selection(),
                after=listing.position_of(after or field("after")),
                matcher=matcher(self.fields["q"]) if field("q") else None,
                search_after=listing.position_of(field("from")),
            )
        except (ValueError, OverflowError) as error:
            raise HTTPException(400, f"This address is not valid: {error}.") from None

    def _selection(self) -> Selection:
        me, field = self.visit.me, self.fields.get
        state = "pending"
        if self.is_history:
            if field("state", "pending") == "pending":
                state = "closed"
            else:
                state = self.fields["state"]
        tenant = listing.tenant_filter(me.tenant or "", None)
        return listing.selection(
            state, me.roles, tenant=tenant, tool=field("tool"), user=field("user")
        )._replace(
            answered_by=field("by"),
            since=self._midnight(field("since"), days_later=0),
            until=self._midnight(field("until"), days_later=1),
            by_answer=self.is_history,
        )

    def _midnight(self, day: str | None, *, days_later: int) -> str | None:
        if day is None:
            return None
        return timestamp(datetime.combine(date.fromisoformat(day) + timedelta(days_later), time(), self.zone))
