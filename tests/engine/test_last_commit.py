"""A turn's last node shares the commit that ends the turn. Any other is committed before what follows it runs."""

import asyncio

import pytest

from ratoon import CachePolicy, InvalidAnswer, NodeOutput, Runner, Workflow, node
from ratoon.ledger.records import Finished, from_row
from ratoon.stores.in_memory import MemoryStore


class Watched(MemoryStore):
    def __init__(self):
        super().__init__()
        self.finished = []

    def commit(self, batches, jobs=()):
        if count := sum(type(from_row(row)) is Finished for batch in batches for row in batch.records):
            self.finished.append(count)
        return super().commit(batches, jobs)


async def first():
    pass


async def last():
    pass


def test_the_last_node_and_its_workflow_finish_in_one_commit():
    Runner(Workflow("w", [("START", first, last)]), store=(store := Watched())).run_sync()
    assert store.finished == [1, 2]


def test_a_last_node_that_goes_to_another_is_committed_before_that_runs():
    async def jump():
        return NodeOutput().with_goto("count")

    async def count():
        return sum(store.finished)

    store = Watched()
    assert Runner(Workflow("w", [("START", jump)], nodes=[count]), store=store).run_sync().output == 1


@pytest.mark.parametrize(
    "workflow",
    [
        Workflow("w", [("START", last)], interrupt_after=["last"]),
        Workflow("w", [("START", Workflow("inner", [("START", last)]), first)]),
        node(Workflow("w", [("START", last)]), cache=CachePolicy()),
    ],
    ids=["a question", "a node of the outer graph", "a cache"],
)
def test_a_last_node_has_its_own_commit_if_anything_follows(workflow):
    class Strict(Watched):
        def cache(self, *entry):
            assert self.finished
            super().cache(*entry)

    Runner(workflow, store=(store := Strict())).run_sync()
    assert store.finished[0] == 1


@pytest.mark.parametrize("in_a_lane", [False, True])
def test_a_crash_right_after_an_answer_is_taken_goes_on_with_that_answer(in_a_lane):
    """Its record has a commit of its own only where it could have lost a race."""
    store, crashes = Watched(), []

    @node(rerun_on_resume=True)
    async def review(ctx):
        answer = await (asyncio.create_task(ctx.ask("Which?")) if in_a_lane else ctx.ask("Which?"))
        crashes.append((store.crashed(), sum(store.finished)))
        return answer

    workflow = Workflow("w", [("START", review)])
    (question,) = Runner(workflow, store=store).run_sync(thread_id="t").questions
    Runner(workflow, store=store).resume_sync("t", {question.id: "red"})
    ((left, recorded),) = crashes
    assert recorded == in_a_lane
    with pytest.raises(InvalidAnswer, match="an answer is final"):
        Runner(workflow, store=left).resume_sync("t", {question.id: "blue"})
    assert Runner(workflow, store=left).resume_sync("t").output == "red"
