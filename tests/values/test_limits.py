import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel

from ratoon import Event, LimitExceeded, Workflow, node


@dataclass
class Box:
    inner: object


class Model(BaseModel):
    inner: object


WRAPS = pytest.mark.parametrize(
    "wrap",
    [lambda v: [v], lambda v: {"k": v}, lambda v: (v,), lambda v: {Decimal(1): v}, Box, lambda v: Model(inner=v)],
    ids=["list", "dict", "tuple", "pairs", "dataclass", "model"],
)


def nested(wrap, levels):
    value = 1
    for _ in range(levels):
        value = wrap(value)
    return value


def test_max_steps_is_exact_and_raising_it_lets_the_thread_go_on(graph):
    def count(node_input):
        return Event(output=node_input + 1, route="more" if node_input < 4 else "done")

    edges = [("START", count, {"more": count, "done": "END"})]
    thread = graph(*edges, max_steps=4)
    with pytest.raises(LimitExceeded, match="max_steps=4"):
        thread.run(0)
    thread.workflow = Workflow("w", edges, max_steps=5)
    assert thread.resume().output == 5


@node(rerun_on_resume=True)
async def descend(ctx, node_input):
    return 1 if node_input == 1 else 1 + await ctx.run_node(descend, node_input - 1)


def test_calls_nest_100_deep_unless_the_runner_allows_more(thread_of):
    assert thread_of(descend).run(100).output == 100
    with pytest.raises(LimitExceeded, match=r"Runner\(max_depth=\)"):
        thread_of(descend).run(101)
    assert thread_of(descend, max_depth=300).run(300).output == 300


@WRAPS
@pytest.mark.parametrize(("levels", "options"), [(200, {}), (400, {"max_value_depth": 400})])
def test_the_depth_of_a_value_is_limited_exactly(thread_of, wrap, levels, options):
    @node(rerun_on_resume=True)
    async def keep(ctx, node_input):
        ctx.state["deep"] = nested(wrap, node_input)
        await ctx.run_node(lambda deep, node_input: deep, [])
        await ctx.ask("Go?")

    thread = thread_of(keep, **options)
    thread.run(levels)
    assert thread.answer(1).status == "completed"
    with pytest.raises(LimitExceeded, match=f"'deep' of keep@1 is nested deeper than {levels}"):
        thread_of(keep, **options).run(levels + 1)


def test_a_cyclic_or_endless_value_is_refused(chain):
    cyclic, box = [], Box(None)
    cyclic.append(cyclic)
    box.inner = box
    for value in (cyclic, box, nested(lambda v: [v], 100_000)):
        with pytest.raises(LimitExceeded, match="max_value_depth"):
            chain(lambda value=value: value).run()


def test_a_value_that_is_small_only_in_memory_is_refused(chain):
    with pytest.raises(LimitExceeded, match="67,108,864 bytes"):
        chain(lambda: nested(lambda v: [v, v], 60)).run()


def test_each_limit_refuses_at_every_place_under_a_cap_on_memory_and_processor_time():
    done = subprocess.run([sys.executable, Path(__file__).with_name("excess.py")], capture_output=True, text=True)
    assert (done.returncode, set(done.stdout.splitlines())) == (0, {"refused"}), done.stderr


def test_the_size_limit_counts_stored_bytes(thread_of):
    def make(node_input):
        return "é" * node_input

    assert len(thread_of(make, max_value_bytes=1003).run(500).output) == 500
    with pytest.raises(LimitExceeded, match=r"output of make@1.*max_value_bytes"):
        thread_of(make, max_value_bytes=1002).run(500)
