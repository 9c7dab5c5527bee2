"""What the inspector says of a thread that cannot go on."""

import sqlite3
from contextlib import closing

import inspector_app
from playwright.sync_api import expect
from test_inspector import browser, page, refusals, url  # noqa: F401

from ratoon import Context, Runner, node


@node(name=inspector_app.WORKFLOWS[0].name, rerun_on_resume=True)
async def approve(ctx: Context):
    return await ctx.ask("Go on?")


def test_the_list_says_what_a_thread_waits_for_and_the_inbox_names_a_damaged_one(page, tmp_path):  # noqa: F811
    Runner(approve, store=tmp_path / "ledger.db").run_sync(thread_id="broken")
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as database, database:
        database.execute("DELETE FROM ledger")
        database.execute("UPDATE threads SET wake_at = 0")
    expect(page.get_by_text("Waits for")).to_be_visible()
    page.get_by_role("link", name="Inbox").click()
    expect(page.get_by_role("alert")).to_contain_text("thread broken cannot be read")
