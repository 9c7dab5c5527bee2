"""How fast ratoon is. Run `python -m benchmarks --help`; docs/speed.md gives the method."""
