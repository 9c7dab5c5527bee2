"""`python -m ratoon` is the `ratoon` command."""

from ratoon.cli import main

if __name__ == "__main__":
    main()
