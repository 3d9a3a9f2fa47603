"""The `compiled` command."""


def main() -> None:
    from compiled.cli import cli

    cli(prog_name="compiled")


if __name__ == "__main__":
    main()
