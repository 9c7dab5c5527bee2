import asyncio

from ratoon.stores.committer import Committer
from ratoon.stores.in_memory import MemoryStore


def test_a_run_that_ends_late_leaves_the_next_run_of_its_thread_listening_for_mail():
    async def main():
        committer, (old, new) = Committer(MemoryStore()), ([].append, [].append)
        committer.watch(1, old)
        committer.watch(1, new)
        committer.unwatch(1, old)
        assert committer.mailboxes == {1: new}
        committer.unwatch(1, new)
        assert committer.mailboxes == {}

    asyncio.run(main())
