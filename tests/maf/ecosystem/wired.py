"""The bank of the middleware tests, with one of MAF's OpenAI clients in place of the scripted one."""

from agent_framework.openai import OpenAIChatClient, OpenAIChatCompletionClient

from tests.support.bank import Bank

APIS = {
    "completions": (OpenAIChatCompletionClient, {}),
    "responses": (OpenAIChatClient, {"store": False}),
    "stored": (OpenAIChatClient, {"store": True}),  # the service keeps the conversation
}


class WiredBank(Bank):
    def __init__(self, evidence, streamed, provider, api):
        super().__init__(evidence, streamed)
        client, self._options = APIS[api]
        self.provider = provider
        self.model = client(model="scripted", base_url=provider.url, api_key="unused")

    def agent(self, **options):
        return super().agent(default_options=dict(self._options), **options)

    async def run(self, *turns, message="go", agent=None, **options):
        self.provider.script(*turns)
        agent, options = agent or self.agent(), {"session": self.session, **options}
        if self.streamed:
            return await agent.run(message, stream=True, **options).get_final_response()
        return await agent.run(message, **options)

    @property
    def told(self):
        return [text for _, text in self.provider.told]
