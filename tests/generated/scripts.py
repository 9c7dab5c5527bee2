"""Makes random scripts out of steps, changes them, and makes a failing one smaller."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import TypedDict

import state_steps as state
import steps as s

from ratoon import Context, Workflow


@dataclass(frozen=True)
class Script:
    root: s.Sequence
    uses_keys: bool
    outage_rate: float

    @cached_property
    def by_id(self):
        return {step.id: step for step in within(self.root)}

    @cached_property
    def expected(self):
        return self.root.expect()

    @cached_property
    def failing_step(self):
        return next((step for step in self.by_id.values() if step.raises), None)

    def workflow(self):
        keys = {key: kind for step in self.by_id.values() for key, kind in step.state_keys().items()}
        schema = TypedDict("State", {"customer": str, **keys}, total=False)
        return Workflow("script", [("START", s.parent)], state_schema=schema)

    def with_step(self, step_id, new):
        """With None, without that step."""

        def rebuilt(step):
            if step.id == step_id:
                return new
            return replace(step, steps=tuple(filter(None, map(rebuilt, step.steps)))) if step.parts() else step

        return replace(self, root=rebuilt(self.root))

    def changes(self):
        """Each is its name, the step as it was, and the changed script."""
        # A retry may call other children than the attempt before it, so no alarm is due under one.
        retried = [step for step in self.by_id.values() if isinstance(step, s.Parent) and step.is_retried]
        exempt = {step.id for each in retried for step in within(each)}
        return [
            (name, step, self.with_step(step.id, new))
            for step in self.by_id.values()
            if step.id not in exempt
            for name, new in step.changes().items()
        ]

    def smaller(self):
        for step in list(self.by_id.values())[1:]:
            yield self.with_step(step.id, None)
            if isinstance(step, s.Lanes | s.Parent):
                yield from (self.with_step(step.id, each) for each in within(step) if not isinstance(each, s.Sequence))
            if isinstance(step, s.Each) and len(step.items) > 1:
                yield self.with_step(step.id, replace(step, items=step.items[:-1]))
        if self.outage_rate:
            yield replace(self, outage_rate=0)


def within(step):
    yield step
    for part in step.parts():
        yield from within(part)


def random_script(random):
    ids, pick = (f"s{number}" for number in count()), random.choice

    def flip():
        return random.random() < 0.5

    def several(depth, most):
        return tuple(step(depth) for _ in range(random.randint(1, most)))

    def each(name):
        manner = pick(s.Each.MANNERS)
        items = ("ann", "bob", "cy", "di", "ed")[: random.randint(3, 5) if manner == "pool" else random.randint(1, 3)]
        return s.Each(name, items, pick(s.Each.HOLDERS), manner)

    def slow_lanes(name):
        first, second = (s.SlowWork(next(ids), pick(s.SlowWork.MANNERS)) for _ in range(2))
        return s.Lanes(name, (s.Sequence(next(ids), (first,)), s.Sequence(next(ids), (second,))))

    def step(depth):
        def lanes(name):
            return s.Lanes(name, tuple(s.Sequence(next(ids), several(depth - 1, 2)) for _ in range(pick([2, 2, 3]))))

        weights = {
            each: 8,
            s.Ask: 3,
            lambda name: s.Approval(name, random.random() < 0.25, flip()): 3,
            lambda name: s.Branch(name, flip()): 1,
            lambda name: s.Patch(name, flip()): hasattr(Context, "patched"),
            lambda name: s.Shipping(name, pick(s.Shipping.MANNERS), flip()): 3,
            lambda name: s.Compensation(name, False): 1,
            lambda name: s.SlowWork(name, pick(s.SlowWork.MANNERS)): 0.5,
            slow_lanes: 0.3,
            state.ModelsArgument: 0.2,
            lambda name: state.Increments(name, pick(state.Writing.MANNERS), pick(list(state.SPELLINGS))): 1,
            lambda name: state.ReadModifyWrite(name, pick(["in turn", "chain"])): 0.5,
            lambda name: state.Form(name, pick(list(state.READERS))): 1,
            lanes: 2.5 * depth,
            lambda name: s.Parent(name, several(depth - 1, 2), random.random() < 0.25): 1.5 * depth,
        }
        return random.choices(list(weights), list(weights.values()))[0](next(ids))

    steps = several(2, 3)
    if random.random() < 0.2:
        failing = [
            s.Compensation("last", True),
            state.ReadModifyWrite("last", pick(["gather", "fan"])),
            state.AddingTheTotal("last", pick(["in turn", "chain"])),
            s.ForgottenAwait("last", pick(["ask", "run_node"])),
        ]
        steps = (*steps[1:], pick(failing) if flip() else s.Parent(next(ids), (pick(failing),), False))
    return Script(s.Sequence("root", steps), random.random() < 0.7, pick([0, 0, 0.2]))
