"""The page on which people approve and reject requests: an ASGI app to mount. It needs the `inbox` extra."""

from maf_audit.evidence.errors import needs_extra

with needs_extra("inbox"):
    from maf_audit.inbox.app import create_app
    from maf_audit.inbox.sign_in import OIDC, Approver

__all__ = ["OIDC", "Approver", "create_app"]
