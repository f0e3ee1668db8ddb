"""Draws the README's chart from runs of the step benchmark.

Run `python benchmarks/chart.py RUN.json ...`, on files that `make bench ARGS="--json RUN.json"` wrote.
"""

import argparse
from pathlib import Path
from statistics import median

import results
from matplotlib.figure import Figure
from workloads import JOBS

ORDER = results.SENNIT, "DDP", "DeepSpeed AutoEP", "transformers EP", results.PADDING_FREE
COLORS = {results.SENNIT: "#2166ac", results.PADDING_FREE: "#d5dae0"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/images/speed.png")
    arguments = parser.parse_args()
    races = results.read(arguments.runs)
    if missing := [name for name in JOBS if f"{name}, fp32" not in races]:
        parser.error(f"The files have no fp32 run of {', '.join(missing)}. Add one that has.")
    figure = Figure(figsize=(8, 5.2), layout="constrained")
    longest = 0.0
    for axes, (name, job) in zip(figure.subplots(3, 2, sharex=True).flat, JOBS.items(), strict=True):
        runs = races[f"{name}, fp32"]
        in_runs = {each: [run.ratio(each) for run in runs if each in run.contenders] for each in ORDER}
        ratios = {each: median(values) for each, values in in_runs.items() if values}
        names = ["peft with DDP" if job.lora and each == "DDP" else each for each in ratios]
        bars = axes.barh(names, ratios.values(), color=[COLORS.get(each, "#aab3bf") for each in ratios])
        axes.bar_label(bars, fmt="%.2f", padding=4)
        longest = max(longest, *ratios.values())
        axes.set(title=job.title, xlim=(0, 1.2 * longest), ylim=(max(4, len(ratios)) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Time of a training step, as a multiple of Sennit's (two CPU ranks, fp32)", fontsize=10)
    figure.savefig(arguments.out, dpi=110)


if __name__ == "__main__":
    main()
