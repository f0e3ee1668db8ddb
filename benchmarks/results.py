"""Reads what the step benchmark measured, and prints it as tables.

Run `python benchmarks/results.py RUN.json ...` for one table of several runs of `make bench ARGS="--json RUN.json"`.
"""

import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

SENNIT = "Sennit"
PADDING_FREE = "DDP, padding-free"
"""It is handed other rows than the padded job's, so it is shown beside the peers and does not count as one."""


@dataclass
class Race:
    """One job, in one precision and one run."""

    target: float
    contenders: dict[str, dict[str, Any]]
    products: dict[str, Any]
    link: dict[str, float] = field(default_factory=dict)

    def seconds(self, contender: str) -> float:
        return median(self.contenders[contender]["seconds"])

    def ratio(self, contender: str) -> float:
        return self.seconds(contender) / self.seconds(SENNIT)

    @property
    def fastest_peer(self) -> str:
        return min(self.contenders.keys() - {SENNIT, PADDING_FREE}, key=self.seconds)

    @property
    def lead(self) -> float:
        return self.ratio(self.fastest_peer)

    @property
    def product_seconds(self) -> float:
        return median(self.products["seconds"])

    @property
    def gflops(self) -> float:
        """Of one core."""
        return self.products["flop"] / self.product_seconds / 1e9

    def outside(self, contender: str) -> float:
        """The seconds of a step that the job's products do not account for."""
        return self.seconds(contender) - self.product_seconds

    @property
    def outside_ratio(self) -> float:
        return self.outside(SENNIT) / self.outside(self.fastest_peer)


def read(files: Iterable[str | Path]) -> dict[str, list[Race]]:
    """By titles such as "fine, fp32". A file need not hold every job."""
    races: dict[str, list[Race]] = {}
    for file in files:
        for title, race in json.loads(Path(file).read_text()).items():
            races.setdefault(title, []).append(Race(**race))
    return races


def label(setting: dict[str, str]) -> str:
    return ", ".join(setting.values()) or "defaults"


def print_table(rows: list[dict[str, Any]]) -> None:
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print("", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def show_race(title: str, race: Race) -> None:
    rows = [
        {
            title: name,
            "settings": label(result["setting"]),
            "seconds (range)": f"{race.seconds(name):.2f} ({min(result['seconds']):.2f} to "
            f"{max(result['seconds']):.2f})",
            "times Sennit's": f"{race.ratio(name):.2f}",
            "outside the products": f"{race.outside(name):.2f}",
            "peak MiB": f"{result['peak_mib']:.0f}",
            "first loss": f"{result['first_loss']:.5f}",
            "first gradient norm": f"{result['first_norm']:.4f}" if result["first_norm"] else "",
        }
        | ({"MB on the link": f"{result['link_bytes'] / 1e6:.1f}"} if race.link else {})
        for name, result in race.contenders.items()
    ]
    print_table(rows)
    print(f"\nThe products take {race.product_seconds:.2f} s, at {race.gflops:.0f} GFLOP/s on each core.")
    if race.link:
        print(f"The link is set to {race.link['set'] / 1e6:.1f} MB/s, and carried {race.link['measured'] / 1e6:.1f}.")
    print(f"Sennit is {race.lead:.2f} times as fast as {race.fastest_peer}. The target is {race.target}.", flush=True)


def in_each(values: Iterable[float], digits: int = 2) -> str:
    return ", ".join(f"{value:.{digits}f}" for value in values)


def show_contenders(races: dict[str, list[Race]]) -> None:
    rows = []
    for title, runs in races.items():
        for name in dict.fromkeys(name for run in runs for name in run.contenders):
            entered = [run for run in runs if name in run.contenders]
            rows.append(
                {
                    "": f"{title}: {name}" if name == SENNIT else name,
                    "settings": label(entered[-1].contenders[name]["setting"]),
                    "seconds": f"{median(run.seconds(name) for run in entered):.2f}",
                    "times Sennit's, in each run": in_each(run.ratio(name) for run in entered if name != SENNIT),
                    "peak MiB": f"{median(run.contenders[name]['peak_mib'] for run in entered):,.0f}",
                }
            )
    print_table(rows)


def show_leads(races: dict[str, list[Race]]) -> None:
    rows = [
        {
            "job": title,
            "Sennit's seconds": f"{median(run.seconds(SENNIT) for run in runs):.2f}",
            "fastest peer": " or ".join(dict.fromkeys(run.fastest_peer for run in runs)),
            "its time over ours": f"{median(run.lead for run in runs):.2f}",
            "in each run": in_each(run.lead for run in runs),
            "target": f"{runs[0].target}, {'met' if all(run.lead >= run.target for run in runs) else 'missed'}",
            "outside the products, ours over its": in_each(run.outside_ratio for run in runs),
            "GFLOP/s": f"{median(run.gflops for run in runs):.0f}",
        }
        for title, runs in races.items()
    ]
    print_table(rows)


if __name__ == "__main__":
    if not (all_races := read(sys.argv[1:])):
        sys.exit(__doc__)
    show_leads(all_races)
    show_contenders(all_races)
