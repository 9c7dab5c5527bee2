"""What the ledger knows of a chat that may be stopped: here, or in a thread of its own on another queue."""

from typing import Any

from ratoon.engine.call import Call
from ratoon.engine.child_calls import isolated_around
from ratoon.ledger.conversation import Entry, has_finished_tool, with_conversation
from ratoon.ledger.history import History
from ratoon.ledger.records import Chatted
from ratoon.ledger.writes import MESSAGES
from ratoon.stores.committer import Committer
from ratoon.values.codec import NONE, decode


def note_chat(call: Call, prompt: Any) -> bool:
    """Puts on record that the call takes part in the conversation. False if that is known, or it is isolated."""
    journal = call.execution.journal
    if apart := isolated_around(call):
        if not (apart.record and apart.record.is_apart):
            journal.append(Chatted(apart.id, "apart", NONE))
        return False
    if call.stopped or (call.record and call.record.prompt is not None):
        return False
    journal.append(Chatted(call.id, "began", call.execution.encoder.encode(prompt, "The message", call)))
    return True


async def filling_of(committer: Committer, gap: Entry) -> Entry:
    return Entry(None, "", notes={"fills": gap.notes["elsewhere"], "with": await said_elsewhere(committer, gap)})


async def said_elsewhere(committer: Committer, gap: Entry) -> list[Any]:
    """The stored entries that belong in the gap. There are none if its thread has been deleted."""
    if not (thread := await committer.read(committer.store.find, gap.notes["elsewhere"])):
        return []
    said: list[Any] = []
    for turn in History(0, await committer.read(committer.store.read, thread.key, 0)).turns[-1:]:
        writes = (write for write in with_conversation(turn, turn.written()) if write.key == MESSAGES)
        for entry in (Entry(*each) for write in writes for each in decode(write.blob)):
            if "elsewhere" in entry.notes:
                said += await said_elsewhere(committer, entry)
            elif "fills" not in entry.notes and (has_finished_tool(entry) or "left" not in gap.notes):
                said.append(entry.stored())
    return said
