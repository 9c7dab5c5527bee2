"""How an agent that chats begins: its message goes on record, and gaps in the conversation are filled."""

from typing import Any

from ratoon.agents.conversation import add_entry, entries_of
from ratoon.agents.hooks import Hooks
from ratoon.engine.chats import filling_of, note_chat
from ratoon.engine.context import Context, call_of
from ratoon.ledger.conversation import gaps_in
from ratoon.ledger.records import Chatted
from ratoon.values.attachments import stored_content
from ratoon.values.codec import NONE


async def open_chat(ctx: Context, prompt: Any, hooks: Hooks) -> None:
    """The message is committed, so that the turn is remembered however soon its process is killed."""
    call = call_of(ctx)
    if note_chat(call, prompt and stored_content(prompt)):
        if hooks.before_model:  # It counts as kept back until they have passed it.
            call.execution.journal.append(Chatted(call.id, "unsent", NONE))
        if prompt is not None:  # One that takes the turn over has no message of its own.
            await call.execution.journal.commit()
    await fill_gaps(ctx)


async def fill_gaps(ctx: Context) -> None:
    """See `remote_chats`."""
    for gap in gaps_in(entries_of(ctx)):
        add_entry(ctx, await filling_of(call_of(ctx).execution.committer, gap))
