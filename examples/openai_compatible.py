"""A real model behind any OpenAI-compatible endpoint. You approve large refunds at the terminal.

pip install agent-framework-openai
OPENAI_API_KEY=... python examples/openai_compatible.py BASE_URL MODEL
"""

import argparse
import asyncio
import getpass
import os
from pathlib import Path

from agent_framework import Agent, Message
from agent_framework.openai import OpenAIChatCompletionClient

from maf_audit import Governance, Rules


def refund(order: str, amount: int) -> str:
    """Refund part of an order."""
    print(f"Refunded {amount} on order {order!r}")
    return "Refunded"


async def main(base_url: str, model: str) -> None:
    key = os.environ.get("OPENAI_API_KEY", "unused")  # a local server needs none
    client = OpenAIChatCompletionClient(model=model, base_url=base_url, api_key=key)
    with Governance(policy=Rules.load(Path(__file__).with_name("policy.yaml"))) as governance:
        agent = Agent(client=client, tools=[refund], middleware=[governance])
        session = agent.create_session()

        result = await agent.run("Refund 40 on order 7, and 900 on order 8.", session=session)
        while result.user_input_requests:
            answers = []
            for request in result.user_input_requests:
                call = request.function_call
                reply = input(f"Run {call.name!r} with {call.parse_arguments()}? [y/N] ")
                answer = governance.approve if reply.strip().lower() in ("y", "yes") else governance.reject
                answers.append(await answer(request, approver=getpass.getuser()))
            result = await agent.run(Message("user", answers), session=session)
    print(f"The model said: {result.text!r}\nNext: maf-audit explain {session.session_id}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("base_url", help="for example http://127.0.0.1:11434/v1")
    parser.add_argument("model")
    asyncio.run(main(**vars(parser.parse_args())))
