"""python -m benchmarks.chart OUT.svg RESULTS.json...: one panel for each machine (matplotlib)."""

import json
import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.lab import Row


def main(target, *files):
    machines = {}
    for run in (json.loads(Path(file).read_text()) for file in files):
        rows = (Row(**each) for each in run["rows"])
        gains = {f"{row.work} | {row.against}": row.gain for row in rows if row.unit == "s"}
        machines.setdefault(run["hardware"], {}).update(gains)
    # The others compare compiled with itself, or with a floor.
    peers = "direct", "cache", "Cache", "process", "cold"
    labels = sorted({k for gains in machines.values() for k in gains if k.endswith(peers)})
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure((12, 0.3 * len(labels) + 1), layout="constrained")
    panels = figure.subplots(1, len(machines), sharey=True, squeeze=False)[0]
    for panel, (hardware, gains) in zip(panels, machines.items(), strict=True):
        for place, label in enumerate(labels):
            if gain := gains.get(label):
                panel.barh(place, gain - 1, left=1, color="#2a7f62" if gain >= 1 else "#b5482a")
                panel.text(max(gain, 1) * 1.15, place, f"{gain:.3g}x", va="center")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(xscale="log", xlim=(0.15, 4000), xlabel="times sooner than the peer")
        panel.set_title(f"{hardware.partition(';')[0]}, {hardware.rpartition(', ')[2]}")
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].set_ylim(len(labels), -1)
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
