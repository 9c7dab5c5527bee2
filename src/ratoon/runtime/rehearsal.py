"""A replay that starts nothing new, to see whether a thread still fits the code."""

from ratoon.core.history import Recorded
from ratoon.runtime.call import Call


class Rehearsal:
    def __init__(self) -> None:
        self.expected: dict[int, Recorded] = {}
        """Finished work under the parents that were replayed, until a call claims it."""

    async def admit(self, call: Call) -> None:
        """Only a parent that has children on record runs. Any other call waits for good, and so the run pauses."""
        past, node = call.past, call.node
        is_question = node.name[0] == "$" and past is not None and past.asked is not None
        is_parent = past is not None and bool(past.children) and node.waits_for_lanes
        if not (is_parent or is_question):
            await call.execution.mailbox.wait(call, call.id, None, pauses=True)
        if past and is_parent:
            self.expected |= {each.id: each for each in past.children if each.has_work and not each.left}
