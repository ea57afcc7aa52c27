"""Races batchloom against hand-written readers on one shuffled first epoch, and prints a table of ratios."""

import argparse
import json
from pathlib import Path

from benchmarks.measuring import print_header, print_row, speed
from benchmarks.readers import limit, recipes, tuned_readers
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--json", type=Path, help="also save the speeds, for benchmarks.chart")
    arguments = parser.parse_args()
    print_header(["Workload", "Samples/s", "Times `recipe`", "Times `tuned`", "Share of `limit`"])
    speeds = {}
    for name in arguments.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        recipe = max(speed(epoch, runs=1, most_seconds=1) for epoch in recipes(workload))
        tuned = max(recipe, *(speed(epoch) for epoch in tuned_readers(workload)))
        speed(workload.first_epoch, runs=1)  # imports, and the first touch of memory
        ours, most = speed(workload.first_epoch), limit(workload)
        print_row(
            name, f"{ours:,.0f}", f"{ours / recipe:,.1f}", f"{ours / tuned:.2f}", f"{ours / most:.0%}" if most else ""
        )
        speeds[name] = {"batchloom": ours, "recipe": recipe, "tuned": tuned, "limit": most}
    if arguments.json:
        arguments.json.write_text(json.dumps(speeds))


if __name__ == "__main__":
    main()
