"""Draws the race: python -m benchmarks.chart SPEEDS.json CHART.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(source: str, target: str) -> None:
    speeds = json.loads(Path(source).read_text())
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speeds), [row["batchloom"] / row["tuned"] for row in speeds.values()], color="#2f6f9f")
    axes.bar_label(bars, fmt="%.1f", padding=-20, color="white")
    axes.axvline(1, color="#444444", linestyle="--", linewidth=1)
    axes.set_xlabel("batchloom's first epoch, as a multiple of the best hand-written reader (dashed)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
