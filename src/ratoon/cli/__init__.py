"""The `ratoon` command."""


def main() -> None:
    from ratoon.cli.commands import cli
    from ratoon.cli.exits import guarded

    guarded(lambda: cli(prog_name="ratoon"))
