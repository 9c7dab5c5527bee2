"""A terminal stops showing text that has been taken back."""

import os
import pty
import select

import pytest
from preloading import AGENTS

pytestmark = pytest.mark.preloaded(*AGENTS)


def test_a_terminal_drops_a_reply_that_is_sent_back(ratoon):
    ratoon.app("""
        from pydantic_ai.models.function import FunctionModel
        async def pieces(messages, info):
            yield "7" if messages[1:] else "Seven"
            while not os.path.exists("second" if messages[1:] else "first"):
                await asyncio.sleep(0.02)
        counter = Agent("counter", "Count.", output_schema=int, model=FunctionModel(stream_function=pieces))
    """)
    ours, theirs = pty.openpty()
    process = ratoon.start("run", "app.py", stderr=theirs)
    os.close(theirs)
    seen = b""
    for texts, sign in (([b"  Seven"], "first"), ([b"  7\r", b"  7\x1b", b"Seven7"], "second")):
        while not any(text in seen for text in texts):
            assert select.select([ours], [], [], 60)[0]
            seen += os.read(ours, 4096)
        (ratoon.folder / sign).touch()
    assert process.communicate()[0] == "7\n" and b"Seven7" not in seen
    os.close(ours)
