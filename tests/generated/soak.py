"""The long run of the generated programs. It exits with 1 if it finds a fault."""

import argparse
import gc
import logging
import os
import sys
import time
from collections import Counter
from itertools import count
from random import Random

from scripts import random_script
from undoing import undo_trials
from verdicts import shrink, try_script


def script_trials(first_seed, wanted):
    """Yields each seed's script, its number of cuts and its findings, until there have been so many cuts."""
    for seed in count(first_seed):
        cuts, findings = try_script(script := random_script(Random(seed)), seed)
        yield seed, script, cuts, findings
        if (wanted := wanted - cuts) <= 0:
            return


def soak_scripts(first_seed, wanted, by_kind):
    kinds, examples, total, began = Counter(), {}, 0, time.monotonic()
    for seed, script, cuts, findings in script_trials(first_seed, wanted):
        if findings and not by_kind:
            script, finding = shrink(script, findings[0])
            sys.exit(f"seed {seed}: {finding.kind}\n{script}\n{finding.detail}")
        for finding in findings:
            kinds[finding.kind] += 1
            examples.setdefault(finding.kind, seed)
        total += cuts
        if total >= wanted or total % 10_000 < cuts:
            print(f"{seed - first_seed + 1:,} scripts, {total:,} cuts, {time.monotonic() - began:.0f} s", flush=True)
    for kind, number in sorted(kinds.items()):
        print(f"{number:6}  {kind}  (seed {examples[kind]})")
    sys.exit(bool(kinds))


def soak_graphs(seed, wanted):
    from trials import run_batch  # It reads the ledger's records, so unlike the scripts it fits only this release.

    cuts, began = [], time.monotonic()
    while sum(cuts) < wanted:
        cuts += run_batch(seed := seed + 1, 50)
        print(f"seed {seed}: {len(cuts):,} graphs, {sum(cuts):,} cuts, {time.monotonic() - began:.0f} s", flush=True)


def soak_undo(first_seed, wanted):
    began, cuts = time.monotonic(), list(undo_trials(first_seed, wanted))
    print(f"{len(cuts):,} workflows with undo, {sum(cuts):,} cuts, {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cuts", type=int, nargs="?", default=100_000)
    parser.add_argument("seed", type=int, nargs="?", default=1000)
    parser.add_argument("--by-kind", action="store_true", help="go on after a finding, and count them by kind")
    parser.add_argument("--graphs", action="store_true", help="try declared graphs instead of scripts")
    parser.add_argument("--undo", action="store_true", help="try workflows with undo functions, outages and cancels")
    given = parser.parse_args()
    logging.disable(logging.ERROR)  # The scripts fail on purpose, and leave lanes behind when they do.
    os.environ.clear()  # Each failure searches it for secrets to mask.
    gc.freeze()
    if given.graphs:
        soak_graphs(given.seed, given.cuts)
    elif given.undo:
        soak_undo(given.seed, given.cuts)
    else:
        soak_scripts(given.seed, given.cuts, given.by_kind)
