"""A thread that is talked to through a new runner each time, as after a restart."""

import asyncio

from pydantic_ai.messages import ToolCallPart, ToolReturnPart

from ratoon import Runner


class Chatting:
    def __init__(self, root, model, path):
        self.root, self.model, self.path = root, model, path / "store.db"

    def do(self, action):
        async def main():
            async with Runner(self.root, store=self.path, model=self.model) as runner:
                return await action(runner)

        return asyncio.run(main())

    def say(self, given=None, **options):
        return self.do(lambda runner: runner.run(given, thread_id="t", **options))

    def resume(self, answers=None, **options):
        return self.do(lambda runner: runner.resume("t", answers, **options))

    def cancel(self):
        return self.do(lambda runner: runner.cancel("t"))

    def messages(self):
        return self.do(lambda runner: runner.messages("t"))


def texts(request):
    """It also checks that each tool call is followed by its result."""
    messages = getattr(request, "messages", request)
    for before, after in zip([None, *messages], [*messages, None], strict=True):
        called = [part.tool_call_id for part in getattr(before, "parts", ()) if isinstance(part, ToolCallPart)]
        assert called == [part.tool_call_id for part in getattr(after, "parts", ()) if isinstance(part, ToolReturnPart)]
    return [part.content for message in messages for part in message.parts if hasattr(part, "content")]
