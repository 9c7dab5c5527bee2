"""All that is outside the ledger for a generated script: the services that it acts on, and the person who answers.

A *deed* is one effect, such as a payment: the id of its step, and what was done. The world notes *facts* about deeds
and steps, and objects at once to a deed that must not happen.
"""

import asyncio
from contextvars import ContextVar

CURRENT = ContextVar("world")
"""Nodes find the world here, since what a closure holds may count as its input."""


def receipt(deed):
    return "{}: {}".format(*deed)


class World:
    def __init__(self, script, random, facts=()):
        self.script, self.random = script, random
        self.facts = dict(facts)
        self.faults = []
        """Each is a symptom, and the id of the step that showed it."""
        self.begun = set()
        """The slow deeds that have begun since their step last did."""
        self._uncommitted = []

    def note(self, *fact):
        self.facts[fact] = True
        asyncio.get_running_loop().note_progress()

    def note_cancelled(self, deed):
        """That binds only a call whose body was running, and only once the engine has had the chance to store it."""
        if deed in self.begun:
            self._uncommitted.append(("cancelled", deed))

    def committed(self):
        while self._uncommitted:
            self.note(*self._uncommitted.pop())

    def knows(self, *fact):
        return fact in self.facts

    def deeds(self, verb="done"):
        return {fact[1] for fact in self.facts if fact[0] == verb}

    def excuses_a_failure(self):
        """Each outage may fail the run once. That can be after a crash, if it was on record by then."""
        if (failures := len(self.deeds("failed"))) == len(self.deeds("met an outage")):
            return False
        self.note("failed", failures)
        return True

    def object_if(self, is_wrong, symptom, deed):
        if is_wrong:
            self.faults.append((symptom, deed[0]))

    async def delay(self):
        turns = self.random.choice([0, 0, 0, 0, 1, 2, 5, None])
        if turns is None:
            await asyncio.sleep(0.01)
        for _ in range(turns or 0):
            await asyncio.sleep(0)

    async def act(self, ctx, deed, seconds=None):
        """The body of a child. Without `seconds` it takes a random moment, and may meet an outage."""
        self.object_if(self.knows("heard", deed), "a recorded call ran again", deed)
        self.object_if(self.knows("cancelled", deed), "a cancelled call started again", deed)
        if seconds is None:
            await self.delay()
            if self.random.random() < self.script.outage_rate and not self.knows("met an outage", deed):
                self.note("met an outage", deed)
                raise ConnectionError("outage")
        elif seconds and not self.knows("done", deed):
            self.begun.add(deed)
            await asyncio.sleep(seconds)
        # A call that does not read its key may run again after a crash, and the engine need not know that it began.
        key = ctx.idempotency_key if self.script.uses_keys else None
        self.object_if(self.facts.setdefault(("done", deed), key) != key, "done twice", deed)
        self.object_if(key and self.facts.setdefault(("key", key), deed) != deed, "two deeds share a key", deed)
        self.object_if(self.knows("refused", deed[0]), "done in spite of a No", deed)
        if seconds is None:
            await self.delay()
        return receipt(deed)

    def hear(self, deed, result):
        """A parent has got this result, so it is on record."""
        self.object_if(result != receipt(deed), "got another's result", deed)
        if result == receipt(deed):
            self.note("heard", deed)
        return result
