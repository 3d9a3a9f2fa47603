"""The `compiled` command."""

import sys


def main() -> None:
    # An application's start should not wait for the imports of the other commands.
    if sys.argv[1:3] == ["run", "--"] and sys.argv[3:]:
        from compiled.cli.run import run

        run(sys.argv[3:])
    from compiled.cli.main import cli

    cli(prog_name="compiled")


if __name__ == "__main__":
    main()
