"""What all pages share. They decide nothing: `approvals` says whose answer counts."""

import asyncio
import logging
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from maf_audit.inbox import words
from maf_audit.inbox.sign_in import Approver, as_voter
from maf_audit.state.approvals.listing import ApprovalRequest, Vote
from maf_audit.state.approvals.votes import Voter

logger = logging.getLogger("maf_audit")

_TITLES = {
    401: "You are not signed in",
    403: "Not allowed",
    404: "Not found",
    503: "The inbox is unavailable",
}


class Visit(NamedTuple):
    """A request from someone who is signed in."""

    http: Request
    me: Approver
    token: str
    """For the forms on the page that they get."""
    form: dict[str, str]

    @property
    def root(self) -> str:
        return str(self.http.scope.get("root_path", ""))

    @property
    def voter(self) -> Voter:
        return as_voter(self.me)

    def asked(self, request: ApprovalRequest) -> bool:
        return request.user is not None and self.voter.goes_by(request.user)

    def last_vote_on(self, request: ApprovalRequest) -> Vote | None:
        mine = [vote for vote in request.votes if vote._is_by(self.voter)]
        return mine[-1] if mine else None


def address_of(http: Request, request_id: str) -> str:
    """A request's page. It keeps the query, which says from what list the reader came."""
    path = f"{http.scope.get('root_path', '')}/requests/{quote(request_id, safe='')}"
    if http.query_params:
        return f"{path}?{http.query_params}"
    return path


class Pages:
    def __init__(self, trace_url: str | None, *, can_sign_out: bool) -> None:
        self._templates = words.templates()
        self._templates.globals |= {"trace_url": trace_url, "can_sign_out": can_sign_out}

    async def render(self, visit: Visit, name: str, status: int = 200, **values: Any) -> Response:
        """On a thread, since agents may share this event loop, and arguments may be large."""
        return await asyncio.to_thread(self._response, visit.http, visit, name, status, values)

    def message(self, http: Request, title: str, text: str, status: int = 200) -> Response:
        return self._response(http, None, "message.html", status, {"title": title, "text": text})

    def refusal(
        self, http: Request, error: Exception, visit: Visit | None = None, typed: str | None = None
    ) -> Response:
        """The page for an `HTTPException`, or for a log that fails. It gives back what was `typed`."""
        answered = None
        if http.method == "POST":
            answered = http.path_params.get("id")
        if not isinstance(error, HTTPException):
            logger.error("The inbox cannot use the audit log: %s", error)
            advice = "Try later."
            if answered:
                advice = "Open the request to see whether your answer is on record."
            error = HTTPException(503, f"The audit log does not answer. {advice}")
        values = {
            "title": _TITLES.get(error.status_code) or HTTPStatus(error.status_code).phrase,
            "text": error.detail,
            "typed": typed,
            # A link, since to reload this page would send the answer again.
            "request_page": answered and error.status_code != 404 and address_of(http, answered),
        }
        response = self._response(http, visit, "message.html", error.status_code, values)
        response.headers.update(error.headers or {})
        return response

    def _response(
        self, http: Request, visit: Visit | None, name: str, status: int, values: dict[str, Any]
    ) -> Response:
        context = {"root": http.scope.get("root_path", ""), "me": None, "source": None, "section": None}
        if visit:
            context |= {"me": visit.me, "voter": visit.voter, "csrf": visit.token}
        return HTMLResponse(self._templates.get_template(name).render(context | values), status)
