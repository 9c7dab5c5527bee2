"""Runs a script, resumes it from every commit in the same world and in a changed one, and compares with the model."""

import asyncio
from random import Random
from typing import NamedTuple

import steps
from virtual_time import run_in_virtual_time
from world import CURRENT, World

from ratoon import NodeFailed, RatoonError, ReplayDivergence, Runner
from ratoon.testing import Clock

THREAD = "t"
MOST_CUTS = 30
"""A larger script is cut at this many of its commits, since the work grows with the square of its size."""


class Finding(NamedTuple):
    symptom: str
    step: str
    """The kind of step that showed it."""
    change: str
    """What changed in that step, if anything did."""
    detail: str

    @property
    def kind(self):
        return f"{self.symptom} | {self.step} | {self.change}"


class Cut(NamedTuple):
    """What a crash leaves: the store after one commit, and the world just before the next."""

    store: object
    facts: dict
    answers: list


class Trial:
    def __init__(self, script, seed):
        self.script, self.random, self.workflow = script, Random(seed), script.workflow()
        self.cuts, self.findings, self._answering = [], [], []

    async def run(self):
        runner, world = Runner(self.workflow, store="memory", clock=Clock()), World(self.script, self.random)
        await runner.submit("root", thread_id=THREAD, state={"customer": "trusted"})
        self._cut_at_commits(runner.store, world)
        self._judge(world, await self._play(runner.store, world, [], is_last=False), "before any cut")
        self.cuts = self.random.sample(self.cuts, min(len(self.cuts), MOST_CUTS))
        changes = self.script.changes()
        for cut in self.cuts:
            # Most resumes meet a changed world. The first run, and those after a divergence, have the same one.
            if changes and self.random.random() < 0.6:
                await self._resume_changed(cut, changes)
            else:
                world = World(self.script, self.random, cut.facts)
                self._judge(world, await self._play(cut.store, world, cut.answers), f"after {list(cut.facts)}")

    def _cut_at_commits(self, store, world):
        """No public name gives the moment of a commit, or a copy of a store."""
        commit, last = store.commit, None

        def cutting(batches, *rest):
            nonlocal last
            if (now := (len(store.read(store.find(THREAD).key, 0)), len(world.facts), self._answering)) != last:
                self.cuts.append(Cut(store.crashed(), dict(world.facts), self._answering))
            last, outcome = now, commit(batches, *rest)
            if batches:
                world.committed()
            return outcome

        store.commit = cutting

    async def _resume_changed(self, cut, changes):
        before = World(self.script, self.random, cut.facts)
        # A change to a step that has not begun can do little harm.
        weights = [5 if before.knows("entered", step.id) else 1 for _, step, _ in changes]
        [(name, step, changed)] = self.random.choices(changes, weights)
        world, when = World(changed, self.random, cut.facts), f"{step.id} changed after {list(cut.facts)}"
        ending = await self._play(cut.store, world, cut.answers)
        old, new = self.script.expected, changed.expected
        binding = before.deeds("done" if self.script.uses_keys else "heard")
        if binding & (old.deeds - new.deeds) and world.deeds() & (new.deeds - old.deeds):
            world.faults.append(("both the old and the new were done", step.id))
        if isinstance(ending, ReplayDivergence) and not step.is_harmless(name, before):
            if world.deeds() & (new.deeds - old.deeds) and not world.faults:
                return  # New work took the place of a call that had not acted yet, so the change cannot be undone.
            # Nothing is lost: with the change undone, the thread ends as if it had never been made.
            world.script, when = self.script, f"{when}, and changed back"
            ending = await self._play(cut.store, world, [])
        # A step that was on record may keep its old result, and a patch may count as passed.
        may_be_old = before.knows("entered", step.id) or isinstance(step, steps.Patch)
        models = [old] if world.script is self.script else [new, old] if may_be_old else [new]
        if before.knows("entered", step.id):
            # A record that the changed code leaves unclaimed looks like one from beyond a patch.
            patches = {each.id for each in changed.by_id.values() if isinstance(each, steps.Patch)} - {step.id}
            models = [model.without(patches) for model in models]
        self._judge(world, ending, when, {step.id: name, None: name}, models, old.deeds | new.deeds)

    async def _play(self, store, world, questions, *, is_last=True):
        """To the end, through outages and questions. Returns the result or the error."""
        CURRENT.set(world)
        runner, failures = Runner(self.workflow, store=store, clock=Clock()), 0
        for _ in range(100):
            answers = {question.id: question.payload for question in questions}
            if not is_last:
                self._answering = questions
            try:
                if answers and self.random.random() < 0.3:
                    await runner.answer(THREAD, answers)
                    answers = None
                for question in questions:
                    if question.payload is False and (is_last or answers is None):
                        world.note("refused", question.message)
                questions = []
                async with asyncio.timeout(120):
                    result = await runner.resume(THREAD, answers or None)
            except (RatoonError, TimeoutError) as error:
                if isinstance(error, NodeFailed) and world.excuses_a_failure():
                    continue
                # A step's own error must come again at a resume, with nothing more done.
                failures += 1
                if failures == 2 or isinstance(error, ReplayDivergence | TimeoutError) or not world.script.failing_step:
                    return error
                continue
            if result.status != "paused" or not result.questions:
                return result
            questions = self.random.sample(result.questions, self.random.randint(1, len(result.questions)))
        return TimeoutError("It was resumed 100 times.")

    def _judge(self, world, ending, when, changes=None, models=None, allowed=None):
        models = models or [self.script.expected]
        faults = world.faults or min((self._faults(world, ending, model, allowed) for model in models), key=len)
        for symptom, step_id in faults[:1]:  # The others may only follow from it.
            kind = self.script.by_id[step_id].kind if step_id else self._suspects()
            change = (changes or {}).get(step_id, "unchanged")
            self.findings.append(Finding(symptom, kind, change, f"{step_id or ''} {when}: {ending!r}"))

    def _faults(self, world, ending, model, allowed):
        failing, done = self.script.failing_step, world.deeds()
        faults = [("done, and not in the model", step) for step, _ in sorted(done - (allowed or model.deeds))]
        if isinstance(ending, Exception):
            if not (failing and isinstance(ending, failing.raises)):
                return [*faults, (f"a false {type(ending).__name__}", None)]
        elif ending.status != "completed":
            return [*faults, (f"it stays {ending.status}", None)]
        else:
            state = {key: sorted(value) if isinstance(value, list) else value for key, value in ending.state.items()}
            faults += [("a wrong result", key) for key in model.results if ending.output.get(key) != model.results[key]]
            faults += [("wrong state", key) for key in model.state if state.get(key) != model.state[key]]
            faults += [("no error", failing.id)] if failing else []
        return faults + [("never done", step) for step, _ in sorted(model.deeds - done)]

    def _suspects(self):
        """An error names no step, so it is filed under what the script has of the usual causes."""
        every = self.script.by_id.values()
        has = {
            "a pool": any(isinstance(step, steps.Each) and step.manner == "pool" for step in every),
            "slow work": any(isinstance(step, steps.SlowWork) for step in every),
            "a timeout or race": any(isinstance(step, steps.Shipping) for step in every),
        }
        return " and ".join(name for name in has if has[name]) or "other steps"


def try_script(script, seed):
    """Returns the number of cuts, and the findings."""
    trial = Trial(script, seed)
    run_in_virtual_time(trial.run())
    return len(trial.cuts), trial.findings


def shrink(script, finding):
    """The smallest script within reach that has the same symptom after the same change, and its finding."""
    for smaller in sorted(script.smaller(), key=lambda each: len(each.by_id)):
        for seed in range(4):
            for found in try_script(smaller, seed)[1]:
                if (found.symptom, found.change) == (finding.symptom, finding.change):
                    return shrink(smaller, found)
    return script, finding
