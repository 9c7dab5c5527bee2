"""The long run of the generated workflows: python tests/generated/soak.py [CUTS] [SEED]"""

import sys
import time

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from programs import programs
from trials import try_program


def run_batch(number, examples, *, shrink=True):
    """Tries so many programs, the same ones for the same number. Returns the cuts made in each."""
    cuts, phases = [], [Phase.generate, Phase.shrink] if shrink else [Phase.generate]

    @seed(number)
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


if __name__ == "__main__":
    wanted = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    number, cuts, began = int(sys.argv[2]) if len(sys.argv) > 2 else 1000, [], time.monotonic()
    while sum(cuts) < wanted:
        cuts += run_batch(number := number + 1, 50)
        print(
            f"seed {number}: {len(cuts):,} programs, {sum(cuts):,} cuts, {time.monotonic() - began:.0f} s", flush=True
        )
