"""The `compiled` command."""

import sys


def main() -> None:
    # An application's start should not wait for the imports of the other commands.
    if sys.argv[1:2] == ["run"] and "--" in sys.argv[:-1]:
        end = sys.argv.index("--")
        if (options := set(sys.argv[2:end])) <= {"--summary", "--strict"}:
            from compiled.cli.run import run

            run(sys.argv[end + 1 :], summary="--summary" in options, strict="--strict" in options)
    from compiled.cli.main import cli

    cli(prog_name="compiled")


if __name__ == "__main__":
    main()
