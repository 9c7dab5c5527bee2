"""Inputs that come while a thread is busy. Each waits as mail, and becomes a turn when those before it have ended.

Posting one and letting a thread go both lock the thread's row. So either the owner learns of the input as it lets go,
or the poster finds the thread free. Should both die, the row still says that the thread is due.
"""

from functools import partial

from ratoon.engine.inputs import Input
from ratoon.engine.program import Program, begin_turn, checked_turn
from ratoon.engine.repeats import check_same_queued
from ratoon.engine.writer import TurnWriter
from ratoon.errors import UnsupportedValue, UsageError
from ratoon.ledger.failures import failure_of
from ratoon.ledger.mail import Cancel, Item, Queued, mail_row, queued_in, read_mail
from ratoon.stores.committer import Committer
from ratoon.stores.journal import Journal, owning
from ratoon.stores.protocol import ThreadInfo
from ratoon.values.codec import decode


async def read_queued(committer: Committer, thread: ThreadInfo) -> list[tuple[int, Queued]]:
    """Oldest first, each with its number in the mail."""
    return queued_in(read_mail(await committer.read(committer.store.mail, thread.key, 0)))


async def enqueue(
    program: Program, committer: Committer, thread: ThreadInfo, given: Input, is_repeatable: bool
) -> bool:
    """False if other mail came first, which for a request that may be repeated could be the same one."""
    assert given.request_id is not None
    store, encode = committer.store, program.encoder.encode
    state = tuple(
        (key, encode(value, "The state key {key!r}", "The run's state=", key)) for key, value in given.state.items()
    )
    item = Queued(given.request_id, given.blob, state, given.labels, given.priority)
    if is_repeatable:
        for _, earlier in await read_queued(committer, thread):
            if earlier.request_id == item.request_id:
                check_same_queued(earlier, item)
                return True
        if await committer.read(store.request, thread.key, item.request_id):  # It has left the mail meanwhile.
            return False
    checked_turn(program, await program.load(committer, thread), given)
    stops = given.if_busy == "interrupt" and not thread.has_ended
    items: list[Item] = [Cancel(thread.head.turn), item] if stops else [item]
    post = partial(store.post, thread.key, list(map(mail_row, items)), thread.posted if is_repeatable else None)
    is_posted = bool(await committer.submit(post))
    committer.look_for_mail()
    return is_posted


async def begin_queued(program: Program, journal: Journal) -> None:
    """Records the first queued input as a turn that is due."""
    before = await program.load_owned(journal)
    if not (queue := queued_in(before.loaded.mail)):  # A copy that was cut short has counted some twice.
        return journal.dequeue(journal.thread.queued)
    number, item = queue[0]
    given = Input(item.input, {}, item.request_id, True, None, item.labels, item.priority)
    try:
        given = given._replace(state={key: decode(blob) for key, blob in item.state})
        begin_turn(journal, given, *checked_turn(program, before, given))
    except (UsageError, UnsupportedValue) as error:
        if program.worker and not isinstance(error, UsageError):
            raise  # Another worker may have the class. If none has, a cancel drops the input.
        # The code or the state has changed since it was queued. It must neither vanish nor hold up the rest.
        given = given._replace(state={}, labels={})
        begun = begin_turn(journal, given, *before.next_turn(program.root.name, given, program.encoder))
        TurnWriter(journal, begun.loaded).cancel(by_caller=False, failure=failure_of(error, program.root.name))
    journal.consume(number)
    journal.dequeue(1)


async def drop_misfit(committer: Committer, thread: ThreadInfo) -> None:
    """Removes the first queued input, which no worker has been able to begin, so that they take up the next."""
    async with owning(committer, thread.thread_id) as journal:
        if journal.thread.is_between_turns and journal.head.misfit is not None:
            for number, _ in (await read_queued(committer, thread))[:1]:
                journal.consume(number)
                journal.dequeue(1)
            journal.summarise(journal.head._replace(misfit=None, tried_by=""))
