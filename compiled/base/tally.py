"""The account of one `compiled run --summary`.

Each process of the run appends a line for each build to the file that COMPILED_TALLY names: an
outcome, and then the seconds that a hit saved or the reason for passing a build through. So the
account is whole even if the daemon exits or is missing. layer/common/tally.c writes the same.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

VARIABLE = "COMPILED_TALLY"


def note(outcome: str, detail: object = "") -> None:
    if path := os.environ.get(VARIABLE):
        with (
            contextlib.suppress(OSError),
            open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file,
        ):
            file.write(f"{outcome} {detail}\n".encode(errors="replace"))


def note_served(origin: str, seconds: float) -> None:
    note("compiles" if origin == "compiled" else "hits", seconds)


def take(path: str) -> dict[str, Any]:
    """Returns the account under the names of the daemon's counters, and removes its file.

    The lines go on to the account of an enclosing run, if there is one.
    """
    names = "hits", "compiles", "failures", "passed_through", "seconds_saved"
    counts: dict[str, Any] = dict.fromkeys(names, 0) | {"pass_reasons": {}}
    with open(path, errors="replace") as file:
        for outcome, _, detail in (line.strip().partition(" ") for line in file):
            note(outcome, detail)
            if outcome in counts:
                counts[outcome] += 1
            if outcome == "hits":
                counts["seconds_saved"] += float(detail or 0)
            elif outcome == "passed_through":
                counts["pass_reasons"][detail] = counts["pass_reasons"].get(detail, 0) + 1
    os.unlink(path)
    return counts


def in_words(counts: Mapping[str, Any], *, explained: bool = False) -> dict[str, str]:
    """Says what counters mean to a person, by topic. A wait for another's compile is a hit.

    `explained` says that the running daemon knows more about what was passed through.
    """
    hits = counts.get("hits", 0) + counts.get("joined", 0)
    compiles, failures, passed = (
        counts.get(n, 0) for n in ("compiles", "failures", "passed_through")
    )
    builds = hits + compiles + failures + passed
    reasons = sorted(counts.get("pass_reasons", {}).items(), key=lambda each: -each[1])
    why = ", ".join(f"{count} {reason}" for reason, count in reasons)
    hint = "; `compiled why` explains" if explained else ""
    return {
        "hits": f"{hits} of {builds} builds" + (f" ({hits / builds:.0%})" if builds else ""),
        "compiles": f"{compiles}" + (f", and {failures} that failed" if failures else ""),
        "passed through": f"{passed}" + (f": {why}{hint}" if why else ""),
        "time saved": f"{counts.get('seconds_saved', 0):.1f} s of compiling",
    }
