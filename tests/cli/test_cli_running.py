import json
import os
import pty
import signal
import sys

import pytest

ECHO = """
def echo(node_input):
    return node_input
inner = Workflow("inner", [("START", echo)])
flow = Workflow("flow", [("START", SubgraphNode(inner))])
"""
ASKS = """
@dataclass
class Order:
    count: int
def make():
    return Order(2)
@node(rerun_on_resume=True)
async def approve(ctx, node_input: Order):
    return [node_input.count, await ctx.ask("Ship it?", payload=node_input, response_schema=bool)]
flow = Workflow("flow", [("START", make, approve)])
if __name__ == "__main__":
    print(Runner(flow).run_sync(thread_id="t").questions[0].id)
"""


def test_the_one_top_level_workflow_runs_and_only_its_output_is_on_stdout(ratoon):
    ratoon.app(ECHO)
    assert ratoon("run", "app.py", "007").stdout == "007\n"
    assert ratoon.json("run", "app:echo", "--input-file", "-", input="\ufeffhi")["output"] == "hi"


@pytest.mark.parametrize("name", ["json.py", "email.py", "my-app.py"])
def test_a_thread_begun_as_a_script_goes_on_under_the_cli_whatever_the_file_is_called(ratoon, name):
    ratoon.app(ASKS, f"apps/{name}")
    question = ratoon.execute([sys.executable, "-P", f"apps/{name}"], 0).stdout.strip()
    assert ratoon.json("resume", f"apps/{name}", "t", "--answer", f"{question}=No")["output"] == [2, False]


@pytest.mark.parametrize("thread", ["it's $HOME", "-t", "a\x1b\nb"])
def test_the_printed_command_answers_the_question_and_may_be_repeated(ratoon, thread):
    ratoon.app(ASKS, "my app.py")
    printed = ratoon("run", "my app.py", f"--thread={thread}", "--store", "a b.db", code=3).stdout
    assert "Ship it?" in printed and "\x1b" not in printed
    assert json.loads(ratoon.paste(printed).stdout) == json.loads(ratoon.paste(printed).stdout) == [2, True]


def test_mistakes_get_a_message_and_exit_2_and_leave_the_question_open(ratoon):
    ratoon.app(ASKS)
    ratoon.app(ECHO + "other = Workflow('other', [('START', echo)])", "two.py")
    question = ratoon.json("run", "app.py", "--thread", "t", code=3)["questions"][0]["id"]
    for arguments, said in [
        (["run", "gone.py"], "no file"),
        (["run", "gone.module:flow"], "no module"),
        (["run", "app.py:flo"], "Did you mean 'flow'"),
        (["run", "two.py"], "two.py:flow, two.py:other"),
        (["run", "app.py", "--state", "x"], "KEY=VALUE"),
        (["run", "app.py", "--store", "two.py"], "not a ratoon store"),
        (["run", "app.py", "--thread", "t"], "resume app.py t"),
        (["resume", "app.py", "u"], "no thread 'u'"),
        (["resume", "app.py", "t", "--answer", "q=1"], question),
        (["resume", "app.py", "t", "--answer", f"{question}=perhaps"], "yes or no"),
        (["show", "t", "--turn", "2"], "no turn 2"),
    ]:
        done = ratoon(*arguments, code=2)
        assert said in done.stderr and "Traceback" not in done.stderr and not done.stdout
    assert [each["id"] for each in ratoon.json("inbox")] == [question]


def test_an_app_that_fails_to_load_shows_its_own_frames_only(ratoon):
    ratoon.app("1 / 0")
    shown = ratoon("run", "app.py", code=2).stderr
    assert "ZeroDivisionError" in shown and shown.count("File ") == 1


def test_a_failed_run_shows_the_users_frames_and_keeps_prints_out_of_the_json(ratoon):
    ratoon.app("""
        print("loading")
        def root_agent():
            print("working")
            os.system("echo child")
            return open("needed").read()
    """)
    done = ratoon("run", "app.py", "--json", code=1)
    result = json.loads(done.stdout)
    assert result["status"] == "failed" and "FileNotFoundError" in result["error"]
    assert "working" in done.stderr and done.stderr.count("File ") == 1
    assert "in root_agent" in ratoon("show", result["thread_id"]).stdout
    (ratoon.folder / "needed").write_text("mended")
    assert "mended" in ratoon.paste(done.stderr).stdout


def test_a_node_that_exits_does_not_pass_for_a_completed_run(ratoon):
    ratoon.app("def root_agent(): sys.exit(0)")
    assert "sys.exit(0)" in ratoon("run", "app.py", code=1).stderr


@pytest.mark.parametrize(("kind", "number"), [("def", signal.SIGINT), ("async def", signal.SIGTERM)])
def test_a_signal_ends_a_stuck_node_and_says_how_to_go_on(ratoon, kind, number):
    ratoon.app(f"""
        {kind} root_agent():
            if not os.path.exists("tried"):
                open("tried", "w").close()
                print("stuck", flush=True)
                time.sleep(600)
            return "done"
    """)
    process = ratoon.start("run", "app.py")
    assert process.stdout.readline() == "stuck\n"
    process.send_signal(number)
    _, said = process.communicate(timeout=30)
    assert process.returncode == 128 + number and "Traceback" not in said
    assert ratoon.paste(said).stdout == "done\n"


def test_a_sync_node_that_timed_out_does_not_keep_the_process_alive(ratoon):
    ratoon.app("root_agent = node(lambda: time.sleep(600), name='slow', timeout=0.1)")
    assert "timeout" in ratoon("run", "app.py", code=1).stderr


def test_a_pipe_that_closes_early_changes_neither_the_exit_code_nor_stderr(ratoon):
    ratoon.app(ASKS)
    process = ratoon.start("run", "app.py")
    process.stdout.close()
    assert "Error" not in process.stderr.read()
    assert process.wait() == 3


def test_a_terminal_gets_a_tree_with_progress_and_is_asked_until_the_answer_fits(ratoon):
    ratoon.app("""
        async def child(node_input):
            return node_input
        @node(rerun_on_resume=True)
        async def root_agent(ctx):
            await asyncio.gather(*(ctx.run_node(child, n, run_id=f"a/child@{n}") for n in range(30)))
            return await ctx.ask("How [red]many?", response_schema={"type": "integer", "minimum": 1})
    """)
    ours, theirs = pty.openpty()
    process = ratoon.start("run", "app.py", stdin=theirs, stderr=theirs)
    os.close(theirs)
    seen = b""
    for asked, answer in enumerate([b"few\n", b"0\n", b"4\n"], 1):
        while seen.count(b"number> ") < asked:
            seen += os.read(ours, 4096)
        os.write(ours, answer)
    assert process.communicate()[0] == "4\n" and process.returncode == 0
    os.close(ours)
    assert all(each in seen for each in (b"child 30/30", b"How [red]many?", b"less than the minimum"))


def test_graph_prints_only_mermaid(ratoon):
    ratoon.app(ECHO + "print('loading')")
    drawn = ratoon("graph", "app.py").stdout
    assert drawn.startswith("flowchart") and '"echo"' in drawn
