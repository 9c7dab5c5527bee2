"""The `ratoon` command."""


def main() -> None:
    from ratoon.cli.exits import guarded, lose_no_interrupt

    lose_no_interrupt()
    from ratoon.cli.commands import cli

    guarded(lambda: cli(prog_name="ratoon"))
