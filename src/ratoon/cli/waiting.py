"""What a thread waits for besides answers, and the commands that take it further."""

from collections.abc import Sequence

from ratoon.cli.output import mark
from ratoon.cli.shell import command
from ratoon.cli.text import line, moment
from ratoon.engine.loading import LoadedThread
from ratoon.ledger.history import Recorded

_LISTED = 20


def waits(
    reading: LoadedThread, app: str, store: str | None, kept: Sequence[str] = (), *, resumable: bool = True
) -> str:
    """Its timers and topics. `kept` are options that the resume command needs."""
    thread, turn = reading.thread, reading.history.turns[-1]
    if turn.status not in ("paused", "running"):
        return ""
    calls = _waiting_under(turn)
    lines = [f"{mark('paused')} {_described(call)}" for call in calls[:_LISTED]]
    if len(calls) > _LISTED:
        lines.append(f"… and {len(calls) - _LISTED:,} more")
    if thread.waits_for:
        lines.append(f"{mark('paused')} It waits for {line(thread.waits_for)}")
    if not resumable:
        return "\n".join(lines)
    topics = dict.fromkeys(call.wait.topic for call in calls[:_LISTED] if call.wait)
    if sends := [command("send", [thread.thread_id, topic, "VALUE"], store=store) for topic in topics if topic]:
        lines += ["To send a message, put in your own value:", *(f"  {each}" for each in sends)]
    if turn.status == "paused" and not reading.questions(plain=True):
        has_mail = reading.posted > thread.head.seen
        lead = "It has new answers or messages. Go on" if has_mail else "Then go on" if calls else "Go on"
        lines.append(f"{lead} with:\n  {command('resume', [app, thread.thread_id], kept, store=store)}")
    return "\n".join(lines)


def _waiting_under(turn: Recorded) -> list[Recorded]:
    queue = [turn]
    for call in queue:
        queue += [c for c in call.children if c.output is None and not (c.failure or c.cancelled or c.abandoned)]
    return [call for call in queue if call.wait and not call.asked]


def _described(call: Recorded) -> str:
    assert call.wait and call.parent
    _, until, topic = call.wait
    what = "" if topic is None else f" for a message on {line(repr(topic))}"
    return f"{line(call.parent.path)} waits{what}{'' if until is None else f' until {moment(until)}'}."
