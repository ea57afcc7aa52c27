"""Races batchloom against hand-written readers on one shuffled first epoch, and prints a table of ratios."""

import argparse
from dataclasses import dataclass

from benchmarks.measuring import print_header, print_row, speed
from benchmarks.readers import limit_speed, recipes, tuned_readers
from benchmarks.workloads import WORKLOADS, Workload


@dataclass
class RaceSpeeds:
    """Samples a second of each contestant. `benchmarks.readers` describes them."""

    batchloom: float
    recipe: float
    tuned: float
    limit: float | None


def race(workload: Workload) -> RaceSpeeds:
    recipe = max(speed(epoch, runs=1, most_seconds=1) for epoch in recipes(workload))
    tuned = max(speed(epoch) for epoch in tuned_readers(workload))
    speed(workload.first_epoch, runs=1)  # a warm-up, for imports and the first touch of memory
    return RaceSpeeds(
        batchloom=speed(workload.first_epoch),
        recipe=recipe,
        tuned=max(tuned, recipe),  # with large rows, the recipe can be the best hand-written reader
        limit=limit_speed(workload),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default all: {', '.join(WORKLOADS)}")
    args = parser.parse_args()

    print_header(["Workload", "Samples/s", "Times `recipe`", "Times `tuned`", "Share of `limit`"])
    for name in args.workloads or WORKLOADS:
        speeds = race(WORKLOADS[name])
        print_row(
            name,
            f"{speeds.batchloom:,.0f}",
            f"{speeds.batchloom / speeds.recipe:,.1f}",
            f"{speeds.batchloom / speeds.tuned:.2f}",
            f"{speeds.batchloom / speeds.limit:.0%}" if speeds.limit else "",
        )


if __name__ == "__main__":
    main()
