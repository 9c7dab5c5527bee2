"""The workloads of `shapes` on DBOS. It has no shared state, so a workflow keeps its values in local variables."""

from typing import Any

from dbos import DBOS
from pydantic import BaseModel

from benchmarks import shapes
from benchmarks.engines.dbos import STORES as STORES
from benchmarks.engines.dbos import configured, step, timed
from benchmarks.trial import Trial, text_of


class Message(BaseModel):
    speaker: str
    text: str


@DBOS.workflow()
async def converse(calls: int, as_models: bool) -> list[Any]:
    kind, said = Message if as_models else dict, []
    while len(said) < calls:
        said.append(await step(kind(**shapes.message(len(said)))))
    return said


@DBOS.workflow()
async def read_rows(calls: int, table: list[dict[str, Any]]) -> int:
    return sum([await step(table[shapes.row_number(i)]["id"]) for i in range(calls)])


@DBOS.workflow()
async def review(calls: int) -> int:
    return sum([await step(await DBOS.recv_async()) for _ in range(calls)])


@DBOS.workflow()
async def hand_on(calls: int, text: str) -> str:
    for _ in range(calls):
        text = await step(text)
    return text


@DBOS.workflow()
async def charge(calls: int, invoice: shapes.Invoice) -> shapes.Invoice:
    for _ in range(calls):
        invoice = await step(shapes.charged(invoice))
    return invoice


@DBOS.step()
async def price(number: int) -> int:
    return number * 2


@DBOS.step()
async def report(number: int) -> str:
    return f"total {number}"


@DBOS.workflow()
async def order(given: str) -> str:
    return await report(await price(await step(int(given))))


async def messages(trial: Trial) -> list[dict[str, str]]:
    return await timed(trial, converse, False)


async def models(trial: Trial) -> list[dict[str, str]]:
    return [dict(each) for each in await timed(trial, converse, True)]


async def rows(trial: Trial) -> int:
    return await timed(trial, read_rows, shapes.table())


async def rounds(trial: Trial) -> int:
    """The answers do not wait for their questions, which would add an interval of polling to each round."""
    with configured(trial):
        DBOS.launch()
        with trial.clock():
            handle = await DBOS.start_workflow_async(review, trial.calls)
            for number in range(trial.calls):
                await DBOS.send_async(handle.workflow_id, number)
            return await handle.get_result(polling_interval_sec=0.01)


async def document(trial: Trial) -> bool:
    text = text_of(shapes.TEXT_BYTES)
    return await timed(trial, hand_on, text) == text


async def threads(trial: Trial) -> list[str]:
    with configured(trial):
        DBOS.launch()
        with trial.clock():
            return [await order(str(i)) for i in range(trial.calls)]


async def invoices(trial: Trial) -> shapes.Invoice:
    return await timed(trial, charge, shapes.invoice())
