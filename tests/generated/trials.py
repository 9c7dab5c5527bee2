"""Runs one program undisturbed, then with other timings and orders of answers, then from a cut at every commit."""

import asyncio
import random
import re
from collections import Counter

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import seed as seeded
from hypothesis import strategies as st
from programs import build, digest, programs

from ratoon import NodeFailed, Runner
from ratoon.ledger import records
from ratoon.ledger.history import History
from ratoon.stores.in_memory import MemoryStore
from ratoon.testing import Clock
from ratoon.values.codec import encode
from ratoon.values.fingerprint import difference

THREAD = "t"
MOST_CUTS = 150
"""A larger program is cut at this many of its commits, since the work grows with the square of its size."""


class Remembering(MemoryStore):
    """Keeps what a crash after each commit would leave."""

    def __init__(self):
        super().__init__()
        self.cuts = []

    def commit(self, batches, jobs=()):
        outcome = super().commit(batches, jobs)
        if self.find(THREAD):
            self.cuts.append(self.crashed())
        return outcome


def ledger(store):
    return store.read(store.find(THREAD).key, 0)


class World:
    """All that is outside the ledger. It also watches what runs."""

    def begin(self, store, seed):
        self.store, self.random, self.outages, self.faults = store, random.Random(seed), set(), []
        self.is_calm = seed is None
        calls = History(0, ledger(store)).calls.values()
        # A failure that no code catches may pass for a caught one while other lanes go on, and then runs again.
        self.settled = {call.path for call in calls if call.output or (call.handled and "broken" in call.name)}
        self._committed, self._read = set(), 0

    def runs(self, ctx, node_input):
        if ctx.node_path in self.settled:
            self.faults.append(f"{ctx.node_path} was recorded, and ran again")
        new = self.store.read(self.store.find(THREAD).key, self._read)
        self._read += len(new)
        self._committed.update(outputs(new))
        if unknown := tokens(repr(node_input)) - self._committed:
            # A sync leaf's thread may have been overtaken between the two lines above, so look once more.
            # An answer is safe in the mail until a commit moves it to the ledger, so the mail is read first.
            known = tokens(repr(self.store.mail(self.store.find(THREAD).key, 0))) | outputs(ledger(self.store))
            self.faults += [f"{ctx.node_path} ran before its input was committed"] * bool(unknown - known)

    async def delay(self):
        for _ in range(0 if self.is_calm else self.random.choice([0, 0, 1, 2, 5])):
            await asyncio.sleep(0)

    def is_out(self, key):
        """Each call meets an outage once at most."""
        is_new = key not in self.outages
        self.outages.add(key)
        return is_new and not self.is_calm and self.random.random() < 0.6


def tokens(text):
    return set(re.findall(r"#[0-9a-f]{10}", text))


def outputs(rows):
    finished = (record for record in map(records.from_row, rows) if type(record) is records.Finished)
    return tokens("".join(record.output.decode("latin-1") for record in finished))


async def play(workflow, world, store, seed):
    """To the end, through failures, timers and questions. Returns the result and how much work finished."""
    world.begin(store, seed)
    runner = Runner(workflow, store=store, clock=(clock := Clock()))
    answers = None
    for _ in range(1000):
        try:
            result = await runner.resume(THREAD, answers)
        except NodeFailed as error:
            assert error.caused_by(ConnectionError), error.traceback
            answers = None
            continue
        assert not world.faults, world.faults
        if result.status == "completed":
            calls = History(0, ledger(store)).calls.values()
            return result.output, result.state, dict(Counter(c.name for c in calls if c.output and not c.built_in))
        wanted = [question for question in result.questions if question.message != "ignored"]
        if not wanted or (result.wake_at and world.random.random() < 0.3):
            clock.advance_to(result.wake_at.timestamp() + 1)
        if wanted and not world.is_calm:
            wanted = world.random.sample(wanted, world.random.randint(1, len(wanted)))
        answers = {question.id: digest(question.message, question.payload) for question in wanted}
    raise AssertionError("it never ends")


async def submitted(workflow, store):
    await Runner(workflow, store=store).submit("input", thread_id=THREAD)
    return store


def compare(expected, got, when):
    assert got == expected, f"{when}, {difference('the result', encode(expected), encode(got))}"


async def _try(program, seed):
    world, seeds = World(), random.Random(seed)
    workflow = build(program, world)
    expected = await play(workflow, world, await submitted(workflow, MemoryStore()), None)
    disturbed = await submitted(workflow, Remembering())
    compare(expected, await play(workflow, world, disturbed, seeds.random()), "with other timings")
    cuts = list(enumerate(disturbed.cuts))
    for number, left in cuts if len(cuts) <= MOST_CUTS else seeds.sample(cuts, MOST_CUTS):
        compare(expected, await play(workflow, world, left, seeds.random()), f"after cut {number}")
    return min(len(cuts), MOST_CUTS)


def try_program(program, seed):
    """Returns the number of cuts."""
    return asyncio.run(asyncio.wait_for(_try(program, seed), 300))


def run_batch(number, examples, *, shrink=True):
    """Tries so many programs, the same ones for the same number. Returns the cuts made in each."""
    cuts, phases = [], [Phase.generate, Phase.shrink] if shrink else [Phase.generate]

    @seeded(number)
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs, st.integers(0, 2**32))
    def trial(program, timing):
        cuts.append(try_program(program, timing))

    trial()
    return cuts
