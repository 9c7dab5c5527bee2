"""Whose a thread is, how it is found, what its nodes are given, and who answers its questions."""

import asyncio
import sqlite3
from dataclasses import dataclass

import pytest

from ratoon import CachePolicy, Context, InvalidAnswer, NotAllowed, RequestInput, Runner, UsageError, Workflow, node


@dataclass
class Deps:
    pool: object


@node(rerun_on_resume=True)
async def desk(context: Context[Deps], node_input):
    if node_input == "ask":
        await context.ask("Refund?", to="managers")
    return context.user, dict(context.labels), context.deps and context.deps.pool is not None


def play(store, steps, workflow=desk, **options):
    async def main():
        async with Runner(workflow, store=store, **options) as runner, asyncio.timeout(60):
            return await steps(runner)

    return asyncio.run(main())


async def ids(runner, **only):
    return [thread.thread_id for thread in await runner.threads(**only)]


def test_nodes_see_the_user_the_labels_and_deps_that_cannot_be_stored(thread_of):
    thread = thread_of(desk, deps=Deps(asyncio.Lock()))
    assert thread.run(user="ann", labels={"plan": "free", "app": "web"}).output[0] == "ann"
    thread.run("ask", labels={"plan": "gold"})
    assert thread.answer(True).output == ("ann", {"plan": "gold", "app": "web"}, True)


def test_threads_are_found_by_exact_user_and_labels(store):
    async def steps(runner):
        await runner.run("ask", thread_id="1", user="ann", labels={"plan": "free", "app": "web"})
        await runner.run(thread_id="2", user="joann", labels={"plan": "free"})
        await runner.run(thread_id="Three\0é", user="ann", labels={"plan": "free"})
        await runner.run(thread_id="Three\0é", labels={"plan": "gold"})
        await runner.fork("1", at="desk@1", new_thread_id="fork")
        assert await ids(runner, user="ann") == ["fork", "Three\0é", "1"]
        assert await ids(runner, user="ann", limit=1, before="fork") == ["Three\0é"]
        assert await ids(runner, labels={"plan": "free"}) == ["fork", "2", "1"]
        assert await ids(runner, user="ann", labels={"plan": "free", "app": "web"}, asking=True) == ["1"]
        assert await ids(runner, user="ann", status="completed", search=" tHREE\0é ") == ["Three\0é"]
        assert await ids(runner, user="an") == await ids(runner, labels={"user": "ann"}) == []
        await runner.delete("1")
        assert await ids(runner, labels={"app": "web"}) == ["fork"]

    play(store, steps)


def test_a_search_by_user_or_label_reads_no_table_whole(tmp_path):
    async def steps(runner):
        await runner.run(user="ann", labels={"plan": "free"})
        runner.store._db.set_trace_callback(statements.append)
        return await ids(runner, user="ann", labels={"plan": "free"})

    statements = []
    assert play(tmp_path / "s.db", steps)
    db = sqlite3.connect(tmp_path / "s.db")
    plans = [row[-1] for sql in statements if "tags" in sql for row in db.execute(f"EXPLAIN QUERY PLAN {sql}")]
    db.close()
    assert plans and not [plan for plan in plans if plan.startswith(("SCAN", "USE TEMP")) and "counted" not in plan]


@pytest.mark.parametrize("owner", ["ann", None])
@pytest.mark.parametrize("options", [{}, {"if_busy": "queue"}, {"if_busy": "interrupt"}, {"request_id": "r"}])
def test_another_users_turn_is_refused(thread_of, owner, options):
    (thread := thread_of(desk)).run("ask", user=owner, request_id="r")
    with pytest.raises(NotAllowed) as refusal:
        thread.run("ask", user="bob", **options)
    assert "ann" not in str(refusal.value)
    assert (thread.get().status, thread.get().queued) == ("paused", 0)


def test_two_users_may_choose_one_request_id(store):
    async def steps(runner):
        return [(await runner.run(user=user, request_id="1")).output[0] for user in ("ann", "bob")]

    assert play(store, steps) == ["ann", "bob"]


@pytest.mark.parametrize(
    "options", [{"user": 7}, {"user": ""}, {"labels": {"n": 1}}, {"labels": ["a"]}, {"if_busy": "wait"}]
)
def test_odd_options_are_refused(options):
    with pytest.raises(UsageError):
        Runner(desk, store="memory").run_sync(**options)


def test_a_cached_result_that_rests_on_the_user_or_deps_is_not_anothers(store):
    @node(cache=CachePolicy())
    def greet(ctx):
        return ctx.user, ctx.labels.get("plan"), str(ctx.deps)

    for user, plan, deps in [("ann", "a", 1), ("bob", "a", 1), ("bob", "b", 1), ("bob", "b", 2)]:
        result = play(store, lambda r, u=user, p=plan: r.run(user=u, labels={"plan": p}), greet, deps=deps)
        assert result.output == (user, plan, str(deps))
    with pytest.raises(UsageError, match=r"CachePolicy\(key="):
        play(store, lambda runner: runner.run(), greet, deps=asyncio.Lock())


def test_a_question_is_listed_for_its_role_and_the_history_says_who_answered(store):
    async def steps(runner):
        (question,) = (await runner.run("ask", thread_id="t", user="ann")).questions
        assert (question.to, await ids(runner, to="managers"), await ids(runner, to="man")) == ("managers", ["t"], [])
        await runner.answer("t", {question.id: True}, by="maria")
        assert await ids(runner, to="managers") == []
        await runner.resume("t", {question.id: True}, by="late")
        return (await runner.history("t")).children[0]

    asked = play(store, steps)
    assert (asked.answered_by, asked.started_at <= asked.answered_at <= asked.ended_at) == ("maria", True)


def test_the_users_own_answer_does_not_count_once_a_deploy_has_addressed_the_question(thread_of):
    def flow(to):
        return Workflow("w", [("START", node(lambda: RequestInput("Refund?", to=to), name="ask"))])

    def parent(to):
        @node(rerun_on_resume=True)
        async def ask(ctx):
            return await ctx.ask("Refund?", to=to)

        return ask

    assert thread_of(flow("managers")).run().questions[0].to == "managers"
    (thread := thread_of(parent(None))).run(user="ann")
    thread.workflow = parent("managers")
    (question,) = thread.answer(True, by="ann").questions
    assert (question.to, thread.answer(False, by="maria").output) == ("managers", False)


def test_an_answer_may_name_the_only_open_question_with_that_interrupt_id(graph):
    def ask(name, interrupt_id):
        return node(lambda: RequestInput("?", interrupt_id=interrupt_id), name=name)

    (thread := graph(("START", (ask("a", "size"), ask("b", "twin"), ask("c", "twin"))))).run()
    with pytest.raises(InvalidAnswer, match="2 open questions"):
        thread.resume({"twin": 1})
    assert len(thread.resume({"size": 1}).questions) == 2
