"""The daemon's program. `compiled serve` and auto-starting clients run it."""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import sys

from compiled import config as configs
from compiled.base.text import printable
from compiled.errors import CompiledError
from compiled_daemon.base import logs
from compiled_daemon.server import at_rest, inheritance
from compiled_daemon.server.lifecycle import StartOptions, serve


def main() -> int:
    parser = argparse.ArgumentParser(prog="compiled serve")
    parser.add_argument("--config")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--on-demand", action="store_true", help="detach, and exit when idle")
    parser.add_argument("--standby-for", type=int, default=0, help=argparse.SUPPRESS)
    parser.add_argument("--totals", choices=["show", "zero"], help="print the stats, and exit")
    given = parser.parse_args()
    inheritance.reset_signals()
    inheritance.allow_many_files()
    if given.on_demand:
        inheritance.reset_limits()
        if os.fork():
            os._exit(0)
    logs.set_up()
    os.environ["COMPILED_DISABLE"] = "1"  # the layer may be loaded here and in the workers too
    try:
        config = configs.in_force(given.config)
        if given.totals:
            print(json.dumps(asyncio.run(at_rest.stats(config, zero=given.totals == "zero"))))
            return 0
        file = given.config and os.path.abspath(given.config)
        options = StartOptions(given.workers, given.on_demand, file, given.standby_for)
        asyncio.run(serve(config, options))
    except (CompiledError, OSError) as error:
        print(f"compiled: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
