import asyncio
import json

from ratoon import Event, NodeFailed, Runner, Workflow, node

HOSTILE = "[bold]\x1b]0;title\x07\x9b\u202e\ud800\x00\r"


def run(ratoon, workflow, thread, node_input=None):
    return Runner(workflow, store=ratoon.folder / ".ratoon/ratoon.db").run_sync(node_input, thread_id=thread)


@node(rerun_on_resume=True)
async def ask(ctx, node_input):
    return await ctx.ask(node_input, payload={node_input: node_input})


def test_looking_makes_no_store(ratoon):
    assert ratoon.json("ls") == ratoon.json("inbox") == []
    ratoon("show", "t", code=2)
    assert not list(ratoon.folder.iterdir())


def test_lists_are_filtered_and_paged(ratoon):
    for thread in "abc":
        run(ratoon, ask, thread, f"{thread}?")
    run(ratoon, node(lambda: 1, name="one"), "d")
    assert [each["thread_id"] for each in ratoon.json("ls", "--workflow", "one")] == ["d"]
    assert [each["message"] for each in ratoon.json("inbox", "--limit", "2")] == ["c?", "b?"]
    first = ratoon("ls", "--status", "paused", "--limit", "2")
    second = ratoon.paste(first.stderr.removeprefix("There are more:"))
    assert [[row[0] for row in page.stdout.splitlines()[1:]] for page in (first, second)] == [["c", "b"], ["a"]]


def test_stored_text_is_shown_and_never_obeyed(ratoon):
    run(ratoon, ask, "t", HOSTILE)
    run(ratoon, ask, HOSTILE, "?")
    for arguments in (["ls"], ["inbox"], ["show", "t"], ["show", "t", "--call", "ask@1"]):
        shown = ratoon(*arguments).stdout
        assert "[bold]\\u001b" in shown and shown.replace("\n", "").isprintable()
    assert ratoon.json("show", "t")["root"]["input"] == HOSTILE


def test_a_wide_fan_out_is_folded_around_its_failure(ratoon):
    async def child(node_input):
        if node_input == 250:
            raise ValueError("the odd one")
        return "x" * 500

    @node(rerun_on_resume=True)
    async def wide(ctx):
        results = await asyncio.gather(*(ctx.run_node(child, n) for n in range(500)), return_exceptions=True)
        return sum(isinstance(each, NodeFailed) for each in results)

    run(ratoon, wide, "t")
    shown = ratoon("show", "t").stdout
    assert "the odd one" in shown and "497 more" in shown and len(shown) < 2000
    assert ratoon("show", "t", "--all").stdout.count("x" * 500) == 499
    assert ratoon.json("show", "t", "--call", "child@251")["root"]["error"]["message"] == "the odd one"


def test_the_tree_has_each_calls_own_writes_and_earlier_turns(ratoon):
    def write(node_input):
        return Event(output=node_input + 1, state={"seen": node_input})

    workflow = Workflow("w", [("START", write, node(lambda node_input: node_input, name="last"))])
    run(ratoon, workflow, "t", 1)
    run(ratoon, workflow, "t", 10)
    root = json.loads(ratoon("show", "t", "--turn", "1", "--json").stdout)["root"]
    assert [(c["path"], c["input"], c["output"], c["writes"]) for c in (root, *root["children"])] == [
        ("w@1", 1, 2, []),
        ("w@1/write@1", 1, 2, [{"key": "seen", "value": 1, "adds": False}]),
        ("w@1/last@1", 2, 2, []),
    ]
    assert ratoon.json("show", "t")["root"]["output"] == 11
