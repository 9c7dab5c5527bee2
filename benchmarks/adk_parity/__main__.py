"""The command."""

import asyncio
import logging
import sys
import warnings
from pathlib import Path

from benchmarks.adk_parity import alike, different
from benchmarks.adk_parity.cases import CASES
from benchmarks.adk_parity.sides import outcomes

__all__ = ["alike", "different"]
GUIDE = Path(__file__).parents[2] / "docs" / "migrating.md"


async def main(names: list[str]) -> int:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"No case is named {', '.join(sorted(unknown))}.")
    counts = {"alike": 0, "documented": 0, "WRONG": 0}
    for name in names or CASES:
        case = CASES[name]
        theirs, ours = await outcomes(case.build, case.script)
        if case.row is None:
            verdict = "alike" if theirs == ours and "error" not in ours else "WRONG"
        else:
            verdict = (
                "documented" if (theirs, ours) == case.expected and f"| {case.row} |" in GUIDE.read_text() else "WRONG"
            )
        counts[verdict] += 1
        print(f"{verdict:<11}{name}" + ("" if verdict == "alike" else f"\n    ADK    {theirs}\n    ratoon {ours}"))
    print(", ".join(f"{count} {verdict.lower()}" for verdict, count in counts.items()))
    return 1 if counts["WRONG"] else 0


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    sys.exit(asyncio.run(main(sys.argv[1:])))
