"""`submit` and `resume --later`: work for a worker or a server. Neither runs a node."""

from collections.abc import Mapping
from typing import Annotated

import typer

from ratoon.cli import exits
from ratoon.cli.parsing.apps import load_app
from ratoon.cli.parsing.arguments import (
    App,
    Attach,
    Input,
    InputFile,
    Json,
    Label,
    NewThread,
    Priority,
    RequestId,
    State,
    Store,
    User,
    WhenBusy,
    with_service,
)
from ratoon.cli.parsing.files import input_text
from ratoon.cli.parsing.values import answer_values, input_value, pairs, state_values
from ratoon.cli.render.output import coloured, dim, line, remark, reserve_stdout, safe, say, say_json
from ratoon.cli.render.pauses import question_list, queued_text, say_result, waits
from ratoon.cli.render.shell import command
from ratoon.client.runner import Runner, TurnOptions
from ratoon.client.service import ThreadService, status_of, traceable
from ratoon.client.shown_state import with_shown_state
from ratoon.engine.driver import Retry
from ratoon.errors import ThreadBusy, UsageError
from ratoon.ledger.records import OnDivergence
from ratoon.stores.in_memory import MemoryStore

_LATER = ["--later"]


def submit(
    app: App,
    text: Input = None,
    input_file: InputFile = None,
    attach: Attach = None,
    thread: NewThread = None,
    state: State = None,
    request_id: RequestId = None,
    user: User = None,
    label: Label = None,
    if_busy: WhenBusy = "refuse",
    priority: Priority = None,
    wait: Annotated[bool, typer.Option("--wait", help="Stay until it pauses or ends, and print its result.")] = False,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Hand a thread, or its next turn, to a worker. Prints its id."""
    text, texts = input_text(text, input_file), pairs("--state", "KEY=VALUE", state or ())
    if wait and if_busy != "refuse":
        request_id = traceable(thread, request_id)  # Other turns may come before and after its own.
    labels = pairs("--label", "KEY=VALUE", label or ())
    options = TurnOptions(request_id=request_id, user=user, labels=labels, if_busy=if_busy, priority=priority)
    runner = (service := _service(app, store)).runner()
    node_input = input_value(runner.workflow, text, attach or ())
    options["thread_id"], options["state"] = thread, state_values(runner.workflow, texts)

    async def work(service: ThreadService) -> int:
        try:
            thread_id = await runner.submit(node_input, **options)
        except ThreadBusy as error:
            if if_busy != "refuse":
                raise
            raise ThreadBusy(
                f"The thread {error.thread_id or thread!r} is unfinished, so it cannot take a new input. "
                "Use --if-busy queue or another --thread, or wait for it to end, or cancel it."
            ) from None
        if wait:
            return await _wait(service, app, thread_id, request_id, store, as_json)
        await _handed_on(runner, thread_id, store, as_json)
        return exits.COMPLETED

    raise typer.Exit(with_service(service, work))


def resubmit(
    app: str,
    thread_id: str,
    answers: Mapping[str, str],
    state: Mapping[str, str],
    on_divergence: OnDivergence,
    retry: Retry | None,
    by: str | None,
    store: str | None,
    as_json: bool,
) -> None:
    runner = (service := _service(app, store)).runner()
    writes = state_values(runner.workflow, state)

    async def work(service: ThreadService) -> None:
        has_failed = (await runner.info(thread_id)).status == "failed"
        values = await answer_values(service, thread_id, answers)
        if has_failed or not answers or on_divergence != "fail" or retry:
            await runner.resubmit(thread_id, values, state=writes, on_divergence=on_divergence, retry=retry, by=by)
        else:  # The answers wake it, and reach it even while it runs.
            await runner.answer(thread_id, values, state=writes, by=by)
        await _handed_on(runner, thread_id, store, as_json)

    with_service(service, work)


def _service(app: str, store: str | None) -> ThreadService:
    reserve_stdout()
    service = ThreadService(store, [load_app(app)])
    if isinstance(service.store, MemoryStore):
        raise UsageError("No other process can reach a store in memory. Give a file or a postgresql:// address.")
    service.store.expect_workers()  # Whoever runs the thread also wakes it from a short sleep.
    return service


async def _handed_on(runner: Runner, thread_id: str, store: str | None, as_json: bool) -> None:
    thread = await runner.info(thread_id)
    if as_json:
        return say_json({"thread_id": thread_id, "status": status_of(thread)})
    say(line(thread_id))
    if thread.queued:
        remark(queued_text(thread.queued))
    who = "A worker" if runner.store.remote else "`ratoon serve`"
    lead = f"It is {thread.status}. See it" if thread.has_ended and not thread.queued else f"{who} runs it. Follow it"
    remark(f"{lead} with:\n  {command('events', [thread_id], store=store)}")


async def _wait(
    service: ThreadService, app: str, thread_id: str, request_id: str | None, store: str | None, as_json: bool
) -> int:
    remark(dim(f"Thread {line(thread_id)}"))  # Now, since Ctrl-C ends only the waiting.
    result = await (runner := service.runner()).wait(thread_id)
    if request_id is not None:
        result = await service.result(thread_id, of=request_id)
    if as_json:
        say_json(with_shown_state(runner.workflow, result))
    elif result.status == "failed":
        remark(f"{coloured('Error:', 'failed')} {safe(result.error or '')}")
        remark(f"Finished work is kept. Try again with:\n  {command('resume', [app, thread_id], _LATER, store=store)}")
    else:
        waiting = waits(await service.load(thread_id), app, store, resumable=False)
        say_result(result, waiting, question_list(result.questions, app, thread_id, store, kept=_LATER))
    return exits.code_of(result.status)
