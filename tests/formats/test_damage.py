import subprocess
import sys
from pathlib import Path


def test_damaged_values_and_records_give_a_clear_error_or_a_value_in_bounded_time_and_memory():
    command = [sys.executable, Path(__file__).with_name("fuzzing.py"), "10000"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = [int(line.split()[-1]) for line in done.stdout.splitlines()]
    assert len(counts) == 8  # Each of the four readers both accepted some and refused some.
    assert min(counts) > 100
