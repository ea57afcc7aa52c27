"""Draws the speeds that `benchmarks.race --json` has saved: python -m benchmarks.chart SPEEDS.json CHART.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(speeds_path: str, chart_path: str) -> None:
    speeds_by_workload = json.loads(Path(speeds_path).read_text())
    ratios = [speeds["batchloom"] / speeds["tuned"] for speeds in speeds_by_workload.values()]

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speeds_by_workload), ratios, color="#2f6f9f")
    axes.bar_label(bars, fmt="%.1f", padding=-20, color="white")  # inside the end of each bar
    axes.axvline(1, color="#444444", linestyle="--", linewidth=1)

    axes.set_xlabel("batchloom's first epoch, as a multiple of the best hand-written reader (dashed)")
    axes.invert_yaxis()  # so that the first workload is on top
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(chart_path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
