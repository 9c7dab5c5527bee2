"""One thread that meets a fault: the processes that run it, and what must hold whatever happened to them."""

import asyncio
import gc
import json
import multiprocessing
import os
import signal
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

import victim

from ratoon import RatoonError, Runner, StoreError
from ratoon.ledger.history import History
from ratoon.stores import store_at

FORK = multiprocessing.get_context("fork")
_HANG = 60


class Process:
    """Forked, so that it starts in milliseconds. Ctrl-C is held back until its work begins, and after that ends."""

    def __init__(self, work, notes):
        self._outcome, sender = FORK.Pipe(duplex=False)
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = FORK.Process(target=self._main, args=(work, notes, sender))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        self._process.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        sender.close()

    def _main(self, work, notes, sender):
        gc.freeze()  # The parent's garbage has finalizers, and Python drops a Ctrl-C that lands in one.
        os.environ["FAULT_NOTES"] = str(notes)
        for stream in (1, 2):
            os.dup2(self._output.fileno(), stream)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            try:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
                outcome = "returned", work()
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
        except (RatoonError, KeyboardInterrupt, SystemExit) as error:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            outcome = "StoreError" if isinstance(error, StoreError) else type(error).__name__, str(error)
        sender.send(outcome)

    def signal_after(self, seconds, number):
        self._process.join(seconds)
        if is_running := self._process.exitcode is None:
            os.kill(self._process.pid, number)
        return is_running

    def end(self):
        """("returned", value), (an error's name, its message), or ("died", exit code)."""
        self.signal_after(_HANG, signal.SIGTERM)
        self._process.join()
        with self._outcome, self._output:
            self._output.seek(0)
            self.output, code = self._output.read(), self._process.exitcode
            assert code != -signal.SIGTERM, f"it hung\n{self.output}"
            assert code != 1, f"it crashed\n{self.output}"
            return self._outcome.recv() if code == 0 else ("died", code)


class Case:
    def __init__(self, store, folder):
        self.store, self.id = str(store), uuid.uuid4().hex
        self._notes = Path(folder, self.id)
        self._notes.touch()
        self._notes.chmod(0o666)
        self._recorded, self._checked = set(), 0

    def fork(self, work):
        return Process(work, self._notes)

    def start(self, go=victim.to_the_end, *arguments, first=lambda: None):
        async def main():
            async with Runner(victim.workflow, store=self.store) as runner:
                return await go(runner, self.id, *arguments)

        return self.fork(lambda: (first(), asyncio.run(main()))[1])

    def notes(self, kind, since=0):
        facts = map(json.loads, self._notes.read_text().split("\n")[since:-1])
        return [fact[1:] for fact in facts if fact[0] == kind]

    def check(self):
        """Call it between processes."""
        again = self._recorded & {path for path, _ in self.notes("ran", self._checked)}
        assert not again, f"recorded, and ran again: {again}"
        with closing(store_at(self.store)) as store:
            records = store.read(thread.key, 0) if (thread := store.find(self.id)) else []
        self.is_under_way = bool(thread) and not thread.has_ended
        recorded = {call.path for call in History(0, records).calls.values() if call.output is not None}
        lost = (self._recorded | {path for (path,) in self.notes("heard")}) - recorded
        assert not lost, f"committed, and lost: {lost}"
        self._recorded, self._checked = recorded, self._notes.read_text().count("\n")

    def finish(self, word="yes"):
        """A new process takes the thread to its end. Returns how many times a call in flight was repeated."""
        self.check()
        outcome = self.start(victim.to_the_end, word).end()
        assert outcome == ("returned", victim.expected(word)), outcome
        return self.repeats()

    def repeats(self):
        self.check()
        # By key, since a call whose start was not committed may get another number when it is made again.
        ran = self.notes("ran")
        keys = {key for _, key in ran}
        assert len(keys) == victim.CALLS, f"{victim.CALLS} calls had {len(keys)} idempotency keys: {ran}"
        return len(ran) - len(keys)
