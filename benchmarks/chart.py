"""python -m benchmarks.chart OUT.svg RESULTS.json...: draws benchmarks.pod's runs (matplotlib)."""

import json
import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.pod import PROGRAMS

BARS = {
    "cold": ("Cold", "#b5482a"),
    "pod": ("Pod", "#2a7f62"),
    "warm": ("Own cache warm", "#999999"),
}


def main(target, *files):
    rows = {name: row for each in files for name, row in json.loads(Path(each).read_text()).items()}
    names = sorted(rows, key=lambda name: -rows[name]["cold"]["seconds"])
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure((9, 0.4 * len(names) + 0.6), layout="constrained")
    panel = figure.subplots()
    for number, (run, (label, colour)) in enumerate(BARS.items()):
        places = [place + 0.27 * (number - 1) for place in range(len(names))]
        seconds = [rows[name][run]["seconds"] for name in names]
        panel.barh(places, seconds, 0.27, label=label, color=colour)
    panel.set_yticks(range(len(names)), [PROGRAMS[name].replace("`", "") for name in names])
    panel.set(xlabel="seconds, from after the imports", ylim=(len(names) - 0.4, -0.6))
    panel.legend(loc="lower right")
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
