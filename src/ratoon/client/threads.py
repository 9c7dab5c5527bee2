"""All that can be done with a store's threads without running them, and so without the app's code."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from time import monotonic, time
from typing import Any, Self

from ratoon.client.following import ThreadFollower
from ratoon.client.messages import ChatMessage, messages_of
from ratoon.engine.answering import Answers
from ratoon.engine.cancelling import CANCEL_TIMEOUT, cancel_unowned, withdraw_calls_of
from ratoon.engine.clock import Clock, Span, seconds
from ratoon.engine.driver import Retry, check_resume_options
from ratoon.engine.inputs import checked_id, checked_labels, checked_mapping
from ratoon.engine.loading import LoadedThread, checkpoint_in
from ratoon.engine.outputs import is_role
from ratoon.engine.policies.retry import check_count
from ratoon.engine.queued_inputs import drop_misfit
from ratoon.engine.writer import TurnWriter
from ratoon.errors import Damaged, ThreadBusy, ThreadNotFound, UnsupportedValue, UsageError
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.mail import Cancel, Item, Message, mail_row
from ratoon.ledger.pruning import awaited, pruned
from ratoon.ledger.recorded import Recorded, Turn
from ratoon.ledger.records import STATUSES, OnDivergence, Status
from ratoon.ledger.resets import owes_undo
from ratoon.ledger.results import Question
from ratoon.ledger.tree import CallTree, States, call_tree
from ratoon.state.schema import OPEN, Schema
from ratoon.stores import store_at
from ratoon.stores.committer import POLL, Committer
from ratoon.stores.journal import owning
from ratoon.stores.protocol import Durability, Snapshot, Store, ThreadInfo, listed_roles, not_found
from ratoon.values.codec import Encoder
from ratoon.values.fingerprint import brief

_TAKEN_UP = 2.0
"""The seconds in which a worker that has room finds a thread that is due."""


class Threads:
    """The threads of a store, for a program that lacks their workflows. A `Runner` has all of these methods too."""

    _plain = True
    """Whether objects are shown as dicts of their fields, because their classes may not be loaded."""
    _owner: str | None = None
    """The signed-in user, in a view that has only their threads."""

    def __init__(
        self, store: str | os.PathLike[str] | Store | None = None, *, durability: Durability = "power"
    ) -> None:
        self.store = store if isinstance(store, Store) else store_at(store, durability)
        self._encoder, self._clock = Encoder(), Clock()
        self._local = threading.local()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Frees the store's files. Forgetting it loses nothing."""
        await self._committer.read(self.store.close)  # A pooler may be waiting for another task of this loop.

    async def info(self, thread_id: str) -> ThreadInfo:
        """The thread as a list shows it."""
        if (thread := await self._committer.read(self.store.find, checked_id("thread id", thread_id))) is None:
            raise not_found(thread_id, self.store)
        return thread

    async def threads(
        self,
        *,
        status: Status | None = None,
        workflow: str | None = None,
        asking: bool = False,
        search: str | None = None,
        user: str | None = None,
        labels: Mapping[str, str] | None = None,
        to: str | None = None,
        limit: int = 50,
        before: ThreadInfo | str | None = None,
    ) -> list[ThreadInfo]:
        """A page of threads, newest first. For the next page, pass the last one, or its id, as `before`.

        `asking` keeps those with open questions, and `search` those whose id contains that text. `user` and
        `labels` must match exactly. `to` keeps those with an open question that is addressed to that role.
        """
        check_count("limit", limit)
        if status is not None and status not in STATUSES:
            raise UsageError(f"status is one of {', '.join(STATUSES)}, not {status!r}.")
        only = {"status": status, "workflow": workflow, "asking": asking, "search": search}
        return await self._newest(limit, before, **only, user=user, labels=labels, to=to)

    async def questions(self, thread_id: str) -> list[Question]:
        """The open questions. One is listed as soon as it is asked, even while other branches still run."""
        return (await self._latest(thread_id)).questions(plain=self._plain)

    async def messages(self, thread_id: str) -> list[ChatMessage]:
        """The whole conversation of the agents that chat, oldest first, with that of an unfinished turn so far."""
        loaded = await LoadedThread.with_state(self._committer, await self.info(thread_id), None, None)
        return await messages_of(self._committer, loaded)

    async def history(self, thread_id: str, *, turn: int | None = None) -> CallTree | None:
        """The root call of the latest turn, or of the one with that number. None if it has not started."""
        loaded = await self._load(thread_id, all_turns=turn is not None)
        turns = loaded.history.turns
        if turn is not None and not (type(turn) is int and 1 <= turn <= len(turns)):
            raise UsageError(f"The thread {thread_id!r} has the turns 1 to {len(turns)}, and no turn {turn!r}.")
        found = turns[turn - 1 if turn else -1]
        return call_tree(loaded.history, found, plain=self._plain, states=await self._states(loaded, found))

    async def events(
        self, thread_id: str, *, after: int = 0, through_pauses: bool = False
    ) -> AsyncIterator[StreamEvent]:
        """The stored events with a seq above `after`, and then new ones as they come, whoever runs the thread.

        It ends when the thread pauses or fails or, with `through_pauses`, only when its turn is over.
        """
        if type(after) is not int or after < 0:
            raise UsageError(f"after is the seq of an event, or 0, not {after!r}.")
        following = ThreadFollower(self._committer, await self.info(thread_id))
        last = partial(self._last_event, thread_id)
        async with aclosing(following.events(after, through_pauses, self._plain, last)) as events:
            async for event in events:
                yield event

    async def answer(
        self,
        thread_id: str,
        answers: Mapping[str, Any],
        *,
        state: Mapping[str, Any] | None = None,
        by: str | None = None,
    ) -> None:
        """Checks answers and stores them, and runs nothing. An executor that has the thread picks them up.

        `state` counts as a write of the node that asked. `by` says who answers, and is recorded.
        """
        await self._post_answers(thread_id, self._answers(answers, state, by))

    async def _post_answers(self, thread_id: str, given: Answers) -> None:
        while not await given.post(self._committer, await self._latest(thread_id)):
            pass
        self._committer.look_for_mail()

    async def send(self, thread_id: str, topic: str, value: Any = None) -> None:
        """Leaves a message for `ctx.receive(topic)` or `ctx.poll(topic)`. It waits, across turns, until it is used."""
        item = Message(checked_id("topic", topic), self._encoder.encode(value, "The message"), self._clock.now())
        await self._post(await self.info(thread_id), item)

    async def cancel(self, thread_id: str) -> Any:
        """Ends the unfinished turn, wherever it runs, and returns once it has stopped. A finished one stays.

        A turn with calls to undo, or with changes to memory that a crash left unsaved, stays `running` until a worker,
        a `resume` or a `Runner`'s cancel has seen to that.
        """
        return await self._cancel(await self.info(thread_id))

    async def _cancel(self, thread: ThreadInfo) -> ThreadInfo:
        """Only the turn that was its latest then."""
        thread_id, turn, began = thread.thread_id, thread.head.turn, monotonic()
        if not thread.has_ended:
            await self._post(thread, Cancel(turn))
        elif thread.is_between_turns and thread.head.misfit is not None:
            await drop_misfit(self._committer, thread)
            return await self.info(thread_id)
        with self.store.subscribers.follow(thread_id) as follower:
            while not thread.has_ended and thread.head.turn == turn:
                if monotonic() - began > CANCEL_TIMEOUT:
                    if (await self._latest(thread_id)).turn.undoing:
                        return await self._until_undone(thread)
                    raise ThreadBusy(
                        f"The executor of the thread {thread_id!r} has not stopped yet; a node may be blocking its "
                        "event loop. The cancel is stored, and takes effect as soon as it can."
                    )
                try:
                    if not await cancel_unowned(self._committer, thread_id, turn):
                        if self.store.remote:
                            await withdraw_calls_of(self._committer, thread.key)
                        thread = await self._until_undone(thread)
                        break
                except ThreadBusy:
                    await follower.wait(POLL)
                thread = await self.info(thread_id)
        if self.store.remote and thread.status == "cancelled":
            await withdraw_calls_of(self._committer, thread.key, CANCEL_TIMEOUT)
        return thread

    async def _until_undone(self, thread: ThreadInfo) -> ThreadInfo:
        """For a cancel that needs the app's code. It waits a while if a worker takes that up."""
        turn, began = thread.head.turn, monotonic()
        while (thread := await self.info(thread.thread_id)).head[:2] == ("running", turn):
            timeout = CANCEL_TIMEOUT if not thread.is_handed_on else _TAKEN_UP if self.store.has_workers else 0
            if monotonic() - began >= timeout:
                break
            await asyncio.sleep(POLL)
        return thread

    async def _until_at_rest(self, thread_id: str) -> None:
        """Returns once the thread has stopped, and no worker is about to take it up."""
        await ThreadFollower(self._committer, await self.info(thread_id)).until_at_rest()

    async def resubmit(
        self,
        thread_id: str,
        answers: Mapping[str, Any] | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        on_divergence: OnDivergence = "fail",
        retry: Retry | None = None,
        by: str | None = None,
    ) -> None:
        """Hands an unfinished thread, such as a failed one or a fork, to a worker or a server to resume."""
        check_resume_options(on_divergence, retry)
        async with owning(self._committer, checked_id("thread id", thread_id)) as journal:
            if answers is not None or state is not None:  # While it is owned, or they would wake a worker too soon.
                await self.answer(thread_id, {} if answers is None else answers, state=state, by=by)
            if not journal.thread.has_ended:
                writer = await TurnWriter.of(journal)
                if retry:
                    writer.retry_caught()
                writer.hand_to_worker(on_divergence)

    async def delete(self, thread_id: str) -> None:
        """Removes the thread with all its records, and stops and removes its queued calls.

        One that is being run is refused: cancel it first.
        """
        await self.info(thread_id)
        # Owned meanwhile, or a worker would dispatch again the calls that are being stopped.
        async with owning(self._committer, thread_id) as journal:
            if self._owner is not None and not journal.thread.has_ended:
                await self._check_owes_no_undo(journal.thread)
            await withdraw_calls_of(self._committer, journal.thread.key, CANCEL_TIMEOUT)
            # Not awaited here: it shares the commit that lets the thread go, so no worker can take it in between.
            removal = self._committer.submit(partial(self.store.delete, thread_id))
        await removal

    async def _check_owes_no_undo(self, thread: ThreadInfo) -> None:
        """Or a user could keep what the turn has reserved for them, by deleting the only record of it."""
        if owes_undo((await LoadedThread.latest(self._committer, thread)).turn):
            raise ThreadBusy(
                f"The thread {thread.thread_id!r} has work that must be undone. Cancel it, and delete it once it is "
                "cancelled."
            )

    async def erase(self, *, user: str) -> int:
        """Removes all that the store has of a user: threads, running or not, memory, and cached results.

        Returns how many threads that makes. If it is cut short, call it again. On SQLite it then rewrites the file,
        so that their bytes are gone from it, and other writers wait for that.
        """
        count, began = 0, monotonic()
        while threads := await self.threads(user=checked_id("user", user), limit=200):
            erased = await asyncio.gather(*map(self._erase, threads))
            count += sum(was and not thread.head.caller for was, thread in zip(erased, threads, strict=True))
            if any(erased):
                began = monotonic()
            elif monotonic() - began > CANCEL_TIMEOUT:
                raise ThreadBusy(f"The thread {threads[0].thread_id!r} has not stopped yet. Erase the user again.")
        if self.store.exists():
            await self._committer.submit(partial(self.store.forget, user))
            await asyncio.get_running_loop().run_in_executor(self.store.executor, self.store.wipe)
        return count

    async def _erase(self, thread: ThreadInfo) -> bool:
        with suppress(ThreadNotFound):
            try:
                await self.delete(thread.thread_id)
            except ThreadBusy:
                await self._post(thread, Cancel(thread.head.turn, undoes=False))
                await asyncio.sleep(POLL)
                return False
        return True

    async def prune(self, older_than: Span, *, workflow: str | None = None) -> int:
        """Deletes the threads that completed or were cancelled longer ago than that, and gives the space back.

        Their queued calls go with them. Returns how many threads that makes. Cached results that have expired go too.
        A paused thread stays, but loses the rounds of its cycles that are as old, with their queued calls.
        """
        if (age := seconds(older_than, "older_than")) < 0:
            raise UsageError(f"older_than cannot be negative, but is {older_than!r}.")
        cutoff = time() - age
        total, some = 0, partial(self.store.prune, cutoff, workflow, self._clock.now())
        if await self.threads(limit=1):  # A write would make a store that is not there.
            while count := await self._committer.submit(some):
                total += count
            async for thread in every_thread(self, "paused", workflow):
                with suppress(Damaged, ThreadBusy, ThreadNotFound):
                    total += await self._drop_past_rounds(thread, cutoff)
        await self._committer.read(self.store.shrink)
        return total

    async def clear_cache(self, node: str | None = None) -> int:
        """Removes the cached results of the nodes with that name, or all of them. Returns how many there were."""
        if node is not None and not (isinstance(node, str) and node.isprintable()):
            raise UsageError(f"clear_cache takes a node's name, not {brief(node)}.")
        return await self._committer.submit(partial(self.store.evict, node))

    @property
    def _committer(self) -> Committer:
        committer: Committer | None = getattr(self._local, "committer", None)
        if committer is None or committer.loop is not asyncio.get_running_loop():
            committer = self._local.committer = Committer(self.store)
        return committer

    async def _load(self, thread_id: str, *, all_turns: bool = False) -> LoadedThread:
        thread = await self.info(thread_id)
        return await LoadedThread.of(self._committer, thread, 0 if all_turns else thread.head.turn - 1)

    async def _latest(self, thread_id: str) -> LoadedThread:
        return await LoadedThread.latest(self._committer, await self.info(thread_id))

    def _answers(self, answers: Mapping[str, Any] | None, state: Mapping[str, Any] | None, by: str | None) -> Answers:
        values, writes = checked_mapping("answers", answers), checked_mapping("state", state)
        by = None if by is None else checked_id("name in by=", by)
        return Answers(values, writes, self._encoder, self._clock.now(), self._schema_at, by)

    async def _states(self, loaded: LoadedThread, turn: Turn) -> States | None:
        return None

    def _schema_at(self, call: Recorded) -> Schema:
        return OPEN

    async def _last_event(self, thread_id: str, seq: int) -> StreamEvent | None:
        return None

    async def _newest(self, limit: int, before: ThreadInfo | str | None, **only: Any) -> list[ThreadInfo]:
        """`only` is a `ThreadFilter`."""
        if not (only.get("workflow") or "").isprintable():  # No name is so, and a database may refuse the text.
            return []
        if only.get("user") is not None:
            checked_id("user", only["user"])
        if only.get("to") is not None:
            if not is_role(only["to"]):
                raise UsageError(f"to is the name of one role, not {brief(only['to'])}.")
            only["asking"] = True
        only["labels"], only["search"] = checked_labels(only.get("labels")), (only.get("search") or "").strip()
        last = await self.info(before) if isinstance(before, str) else before
        found: list[ThreadInfo] = []
        while len(found) < limit:
            page = await self._committer.read(self.store.threads, before=last and last.key, limit=limit, **only)
            current = [await self._less_answered(thread) for thread in page]
            current = [thread for thread in current if listed_roles([only.get("to")]) in thread.head.addressed]
            found += [thread for thread in current if thread.head.questions or not only.get("asking")]
            if len(page) < limit:
                break
            last = page[-1]
        return found[:limit]

    async def _less_answered(self, thread: ThreadInfo) -> ThreadInfo:
        """The stored count includes the questions whose answers no executor has seen yet."""
        if not (thread.head.questions and thread.has_news):
            return thread
        try:
            still_open = (await LoadedThread.latest(self._committer, thread)).questions(plain=True)
        except (Damaged, UnsupportedValue):
            return thread
        roles = listed_roles(question.to for question in still_open)
        return replace(thread, head=thread.head._replace(questions=len(still_open), addressed=roles))

    async def _drop_past_rounds(self, thread: ThreadInfo, cutoff: float) -> int:
        """With the threads of their queued calls, which it counts.

        It does not hold the thread up. If that goes on meanwhile, its rounds are left for the next time.
        """
        committer, store = self._committer, self.store
        saved = await committer.read(store.snapshot, thread.key) if thread.created_at <= cutoff else None
        if not saved or not (checkpoint := checkpoint_in(saved)) or checkpoint.turn != thread.head.turn:
            return 0
        rows = await committer.read(store.read, thread.key, 0)
        if len(rows) < saved.seq or not (left := pruned(rows, checkpoint, saved.seq, cutoff)):
            return 0
        past, calls = awaited(rows) - awaited(left[0]), await committer.read(store.calls_of, thread.key)
        keys = [each.key for each in calls if each.head.caller == thread.key and each.thread_id in past]
        return await committer.submit(partial(store.rewrite, thread, left[0], Snapshot.of(saved.seq, left[1]), keys))

    async def _post(self, thread: ThreadInfo, item: Item) -> None:
        if not await self._committer.submit(partial(self.store.post, thread.key, [mail_row(item)], None)):
            raise not_found(thread.thread_id, self.store)
        self._committer.look_for_mail()


async def every_thread(
    threads: Threads, status: Status | None = None, workflow: str | None = None
) -> AsyncIterator[ThreadInfo]:
    """Newest first, a page at a time."""
    last = None
    while page := await threads.threads(status=status, workflow=workflow, limit=1000, before=last):
        for last in page:
            yield last
