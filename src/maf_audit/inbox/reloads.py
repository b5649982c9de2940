"""Keeps a reload of an error page from sending an answer again, when nobody has pressed a button.

The log may be what failed, so the browser itself remembers which forms came to nothing.
"""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from maf_audit.evidence.identity import fingerprint
from maf_audit.inbox.guards import FORM_SECONDS
from maf_audit.inbox.sign_in import Cookies

_COOKIE = "failed"
_MAX_FORMS = 20


class Reloads:
    def __init__(self, cookies: Cookies) -> None:
        self._cookies = cookies

    def note_failure(self, request: Request, form: dict[str, str], response: Response) -> None:
        # Our script stays on the page, where the button may be pressed again.
        is_from_script = request.headers.get("sec-fetch-dest") == "empty"
        if "csrf" in form and not is_from_script:
            failed = dict.fromkeys([*self._failed(request), _name_of(form)])
            self._cookies.put(response, _COOKIE, list(failed)[-_MAX_FORMS:], FORM_SECONDS)

    def refuse(self, request: Request, form: dict[str, str]) -> None:
        """Raises `HTTPException` if this form has failed before."""
        if form and _name_of(form) in self._failed(request):
            raise HTTPException(409, "This form failed before, and is not sent again. Open its page anew.")

    def _failed(self, request: Request) -> list[str]:
        return self._cookies.get(request, _COOKIE, FORM_SECONDS) or []


def _name_of(form: dict[str, str]) -> str:
    return fingerprint(form["csrf"])[:16]
