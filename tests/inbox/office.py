"""A governed agent that pays, and the inbox of those who approve its payments."""

import html
import json
import re
from urllib.parse import quote

import httpx2
from agent_framework import Agent, AgentSession, tool
from starlette.applications import Starlette
from starlette.routing import Mount

from maf_audit import Decision
from maf_audit.evidence.assertion import from_base64url
from maf_audit.inbox import Approver, create_app
from maf_audit.testing import ScriptedClient, call
from tests.support.authenticator import Authenticator

PEOPLE = {
    "mia": Approver("mia", ["manager"], "acme"),
    "omar": Approver("omar", ["manager"], "acme"),
    "anna": Approver("anna", ["manager"], "acme"),
    "carl": Approver("carl", ["clerk"], "acme"),
    "rival": Approver("mia", ["manager"], "rival"),
    "lena": Approver("lena", ["manager"], "acme", "oid-1"),
    "renamed": Approver("lena.k", ["manager"], "acme", "oid-1"),
    "namesake": Approver("lena", ["manager"], "acme", "oid-2"),
    "nomad": Approver("mia", ["manager"]),
}
TWO, SIGNED = 20_000, 90_000
"""Amounts that need two managers, and two managers' passkeys."""


def policy(asked):
    amount = asked.arguments["amount"]
    terms = {
        "role": "manager",
        "not_requester": True,
        "count": 1 + (amount >= TWO),
        "passkey": amount >= SIGNED,
    }
    return Decision.require_approval(
        "Managers check payments", rule="review", approvers=terms, expires="4h", editable=["amount", "note"]
    )


def by_cookie(request):
    return PEOPLE.get(request.cookies.get("who"))


class Office:
    def __init__(self, governance, evidence=None):
        self.governance, self.evidence = governance, evidence
        self.paid, self.model, self._sessions = [], ScriptedClient(), {}

        @tool
        def pay(amount: int | float, note: object = None) -> str:
            self.paid.append(amount)
            if note == "fail":
                raise ConnectionError
            return "paid"

        self._agent = Agent(client=self.model, name="claims", tools=[pay], middleware=[self.governance])
        self.app = self.mounted(by_cookie, trace_url="http://localhost/jaeger/{trace_id}")

    def mounted(self, authenticate, **options):
        return Starlette(routes=[Mount("/inbox", create_app(self.governance, authenticate, **options))])

    async def ask(self, amount, *, user="anna", tenant="acme", **more):
        """The ID of a new request."""
        return await self.ask_for(call("pay", amount=amount, **more), user=user, tenant=tenant)

    async def ask_for(self, turn, *, user="anna", tenant="acme"):
        session = AgentSession()
        self.model.turns.append(turn)
        with self.governance.scope(user=user, tenant=tenant):
            [request] = (await self._agent.run("pay", session=session)).user_input_requests
        self._sessions[request.id] = session
        return request.id

    async def resume(self, request_id):
        with self.governance.scope(user="anna", tenant="acme"):
            session = AgentSession.from_dict(self._sessions[request_id].to_dict())  # as saved at the pause
            await self._agent.run(await self.governance.answers(session), session=session)

    def events(self):
        return [record["event"] for record in self.evidence.records("approval.", "key.")]

    def visitor(self, who=None, app=None, site="http://localhost", **transport):
        return Visitor(
            transport=httpx2.ASGITransport(app or self.app, **transport),
            base_url=f"{site}/inbox",
            cookies={"who": who} if who else None,
        )


def page_of(request_id):
    return f"/requests/{quote(request_id, safe='')}"


def _change_page(request_id):
    return page_of(request_id).replace("/requests/", "/change/")


def text_of(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


def listed(response):
    return re.findall(r'href="/inbox/requests/([^"?]*)', response.text)


def link(response, name):
    """Where the link with this ID leads, within the inbox."""
    found = re.search(rf'id="{name}"[^>]* href="/inbox([^"]*)"', response.text)
    return found and html.unescape(found[1])


class Visitor(httpx2.AsyncClient):
    """Uses the pages' own forms, as a browser would."""

    async def token(self):
        return re.search(r'name="csrf" value="([^"]*)"', (await self.get("/passkeys")).text)[1]

    async def answer(self, request_id, verdict="approve", *, headers=None, **fields):
        form = {"csrf": await self.token(), "verdict": verdict, **fields}
        return await self.post(page_of(request_id), data=form, headers=headers)

    async def enrol(self, passkey=None, name="", **options):
        passkey, page = passkey or Authenticator(), (await self.get("/passkeys")).text
        token = re.search(r'name="csrf" value="([^"]*)"', page)[1]
        await self.post(
            "/passkeys",
            data={"csrf": token, "name": name, "passkey": passkey.create(_challenge(page), **options)},
        )
        return passkey

    async def review_change(self, request_id, **values):
        form = {f"value.{name}": text for name, text in values.items()}
        return await self.post(_change_page(request_id), data={"csrf": await self.token(), **form})

    async def confirm_change(self, request_id, review, passkey=None):
        form = {
            name: html.unescape(value)
            for name, value in re.findall(r'name="(\w+)" value="([^"]*)"', review.text)
        }
        signed = {"passkey": passkey.get(_challenge(review.text))} if passkey else {}
        return await self.post(_change_page(request_id), data=form | signed)

    async def change(self, request_id, passkey=None, **values):
        return await self.confirm_change(request_id, await self.review_change(request_id, **values), passkey)

    async def challenge(self, request_id, verdict="approve"):
        return _challenge((await self.get(page_of(request_id))).text.partition(f'id="{verdict}"')[2])

    async def sign(self, passkey, request_id, verdict="approve"):
        signature = passkey.get(await self.challenge(request_id, verdict))
        return await self.answer(request_id, verdict, passkey=signature, reason="checked")


def _challenge(page):
    [options] = json.loads(html.unescape(re.search(r'data-passkey="([^"]*)"', page)[1])).values()
    return from_base64url(options["challenge"])
