"""Plays a recorded thread through today's code, on a store in memory."""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ratoon.agents.models import sends_nothing
from ratoon.client.blocking import block_on
from ratoon.client.runner import Runner
from ratoon.engine.inputs import Input
from ratoon.engine.program import begin_turn
from ratoon.errors import RatoonError, UsageError
from ratoon.ledger.failures import error_of
from ratoon.ledger.results import NO_USAGE
from ratoon.stores.journal import owning
from ratoon.stores.protocol import Store
from ratoon.testing.fresh_names import check_reached, check_spelling
from ratoon.testing.masking import fits_masked
from ratoon.testing.past import PastCall, PastThread, PastTurn, opened_unchanged, read_past
from ratoon.testing.past_file import read_export
from ratoon.testing.rerun_results import Difference, Rerun, RerunTurn, TurnResult, Unrecorded
from ratoon.testing.rerun_turn import Rules, TurnPlayer
from ratoon.testing.script import ToolCall
from ratoon.testing.state_changes import Same, StateChanges
from ratoon.values.codec import NONE
from ratoon.values.json.outward import readable
from ratoon.values.sameness import same_value
from ratoon.values.secrets import masked

_MOST_SHOWN = 20


class ExportDiffers(AssertionError):
    """The code does something else than it did in an exported thread."""

    def __init__(self, path: object, result: Rerun) -> None:
        self.differences = result.differences
        shown = [*map(str, result.differences[:_MOST_SHOWN])]
        shown += [f"... and {more:,} more"] if (more := len(result.differences) - _MOST_SHOWN) > 0 else []
        head = f"The code does something else than in {path} (- then, + now). If that is meant, export a new thread."
        super().__init__(masked("\n\n".join([head, *shown])))


async def rerun(
    workflow: Any,
    thread_id: str,
    *,
    store: str | os.PathLike[str] | Store | None,
    model: Any = None,
    live: Collection[str] = (),
    fresh: Collection[str] = (),
    **options: Any,
) -> Rerun:
    """Plays a thread's turns through today's code, in memory, and writes nothing::

        result = await rerun(desk, "chat-7", store="shop.db", model="openai:gpt-5")
        print(result.output, result.unrecorded, *result.differences)

    Parents and model requests run. Any other call gets its recorded result if its name, its input and the state
    that it reads are the same. Without a record it runs only if it is named in `live`. Otherwise the rerun stops
    there, and lists it in `unrecorded`. Those in `fresh` run even with a record. The other options, such as `deps`,
    are a `Runner`'s.
    """
    async with opened_unchanged(store) as threads:
        past = await read_past(threads, thread_id)
    check_spelling(_names("fresh", fresh), [workflow], past)
    return await play(workflow, past, live, fresh, {**options, "model": model})


def check_export(
    workflow: Any, path: str | os.PathLike[str], *, fresh: Collection[str] = (), prompts: bool = True, **options: Any
) -> Rerun:
    """Plays a file from `ratoon export` with no model, and raises `ExportDiffers` if the code does something else::

        def test_a_broken_kettle_is_refunded():
            check_export(desk, "tests/refund.json")

    With `prompts=False`, what agents send may differ. `fresh` and the other options are as for `rerun`.
    """
    __tracebackhide__ = True
    result = block_on(_play_export(workflow, read_export(path), fresh, prompts, options))
    if result.differences:
        raise ExportDiffers(path, result)
    return result


async def _play_export(
    workflow: Any, past: PastThread, fresh: Collection[str], prompts: bool, options: dict[str, Any]
) -> Rerun:
    sends_nothing.set(True)
    check_spelling(_names("fresh", fresh), [workflow], past)
    return await play(workflow, past, (), fresh, options, is_export=True, compares_prompts=prompts)


async def play(
    workflow: Any,
    past: PastThread,
    live: Collection[str],
    fresh: Collection[str],
    options: dict[str, Any],
    *,
    is_export: bool = False,
    compares_prompts: bool = False,
    around_sending: Callable[..., Any] | None = None,
) -> Rerun:
    """`options` are the runner's. For the rest, see `Rules`."""
    runner: Runner = Runner(workflow, **{**options, "store": "memory"})
    if runner.workflow.name != past.workflow:
        raise UsageError(
            f"The thread {past.thread_id!r} belongs to the workflow {past.workflow!r}, not to "
            f"{runner.workflow.name!r}. To try a variant on it, give that the same name."
        )
    same: Same = (lambda old, new: same_value(old, new) or fits_masked(old, new)) if past.is_masked else same_value
    allowed, state = (_names("live", live), _names("fresh", fresh)), StateChanges(past, same)
    rules = Rules(*allowed, same, state, _parents(past), is_export, compares_prompts, around_sending)
    played: list[tuple[TurnPlayer, list[Unrecorded]]] = []
    for turn in past.turns:
        runner._configure(intercept=(player := TurnPlayer(turn, rules)))
        status, unrecorded = await _play_turn(runner, past.thread_id, turn, player)
        check_reached(rules.fresh, player.replayed)
        played.append((player, unrecorded))
        if unrecorded or status not in ("completed", "cancelled"):
            break
    return await _result(runner, past, played, same)


def _names(option: str, given: Any) -> frozenset[str]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise UsageError(f"{option} is a list of names, such as ['lookup'], not {given!r}.")
    names = list(given)
    if others := [each for each in names if not isinstance(each, str)]:
        raise UsageError(f"{option} takes the names of nodes and tools, as text, not {others[0]!r}.")
    return frozenset(names)


def _parents(past: PastThread) -> set[tuple[str | None, str]]:
    """One that once came to a result by itself may act in its own body."""
    found: dict[tuple[str | None, str], bool] = {}
    for call in (call for turn in past.turns for call in turn.calls() if call.calls_nodes or call.has_result):
        key = call.parent.name if call.parent else None, call.name
        found[key] = found.get(key, True) and call.calls_nodes
    return {key for key, always in found.items() if always}


async def _play_turn(
    runner: Runner, thread_id: str, turn: PastTurn, player: TurnPlayer
) -> tuple[str, list[Unrecorded]]:
    await _begin(runner, thread_id, turn)
    if turn.root or turn.status != "cancelled":
        await _to_its_end(runner, thread_id, runner.resume(thread_id))
    status = (await runner.info(thread_id)).status
    if turn.status == "cancelled" and status not in ("completed", "cancelled"):
        await _to_its_end(runner, thread_id, runner.cancel(thread_id))
        status = (await runner.info(thread_id)).status
    return status, player.unrecorded(status)


async def _to_its_end(runner: Runner, thread_id: str, running: Any) -> None:
    """A turn's failure is on record, and is part of the result."""
    try:
        await running
    except RatoonError:
        if (await runner.info(thread_id)).status != "failed":
            raise


async def _begin(runner: Runner, thread_id: str, turn: PastTurn) -> None:
    """With the recorded writes as they are. As a run's `state=`, a default would count as an increment."""
    committer, program = runner._committer, runner._program
    if memory := {write.key: bytes(write.value) for write in turn.memory}:
        await committer.submit(partial(runner.store.remember, turn.user, list(memory), lambda _: memory, None))
    given, keys = Input(turn.input, {}, None, True, turn.user, turn.labels), {write.key for write in turn.state}
    async with owning(committer, thread_id, program.root.name) as journal:
        record, state, snapshot = (await program.load_owned(journal)).next_turn(
            program.root.name, given, program.encoder
        )
        writes = (*(each for each in record.writes if each[0] not in keys), *(each.entry() for each in turn.state))
        # The salt is kept, so that what the code makes of an idempotency key still matches.
        record = record._replace(writes=writes, salt=turn.salt, given=turn.given_keys, own_keys=turn.own_keys)
        begin_turn(journal, given, record, state, snapshot)


async def _result(
    runner: Runner, past: PastThread, played: list[tuple[TurnPlayer, list[Unrecorded]]], same: Same
) -> Rerun:
    turns, differences = [], []
    again = await read_past(runner, past.thread_id)
    for before, now, (player, unrecorded) in zip(past.turns, again.turns, played, strict=False):
        old, new = _summary(before, player.replayed), _summary(now, ())
        if unrecorded:
            new = replace(new, status="stopped", output=None, error=None)
        differences += player.differences(has_stopped=bool(unrecorded))
        path = f"{past.workflow}@{before.number}"
        if not _ends_alike(before, now, old, new):
            ends = (f"{each.status}: {each.error}" if each.error else each.status for each in (old, new))
            differences.append(Difference(before.number, "status", path, *ends))
        elif old.status == "completed" and not same(_output(before), _output(now)):
            differences.append(Difference(before.number, "output", path, old.output, new.output))
        turns.append(RerunTurn(before.number, readable(before.input), old, new))
    state: dict[str, Any] = {}
    with suppress(RatoonError):  # What keeps the state from being read is the last turn's error too.
        state = (await runner.get(past.thread_id)).state
    last, usage = turns[-1].new, sum((each.new.usage for each in turns), NO_USAGE)
    left = len(past.turns) - len(turns)
    untried = sorted({name for player, _ in played for name in player.untried})
    ending = last.status, last.output, last.error, state
    return Rerun(past.thread_id, *ending, usage, played[-1][1], differences, turns, left, untried)


def _ends_alike(before: PastTurn, now: PastTurn, old: TurnResult, new: TurnResult) -> bool:
    if old.status == new.status == "failed" and before.failure and now.failure:
        return before.failure[:2] == now.failure[:2]
    return old.status == new.status or (old.status == "running" and new.status in ("paused", "completed"))


def _output(turn: PastTurn) -> bytes:
    return (turn.root and turn.root.output) or NONE


def _summary(turn: PastTurn, left_out: Collection[PastCall]) -> TurnResult:
    calls = [each for each in turn.calls() if each not in left_out]
    return TurnResult(
        turn.status,
        readable(_output(turn)) if turn.status == "completed" else None,
        str(error_of(turn.failure)) if turn.failure else None,
        [ToolCall(each.name, readable(each.input)) for each in calls if each.is_tool and not each.is_spare],
        sum((each.usage for each in calls), NO_USAGE),
        sum(each.seconds for each in calls),
    )
