"""Draws the README's chart from runs of the step benchmark.

Run `python benchmarks/chart.py RUN.json ...`, on files that `make bench ARGS="--json RUN.json"` wrote.
"""

import json
import sys
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

TITLES = {"fine, fp32": "64 experts, top-8", "coarse, fp32": "8 experts, top-2"}
PEERS = "DDP", "DeepSpeed AutoEP", "transformers EP"


def main() -> None:
    runs = [json.loads(Path(name).read_text()) for name in sys.argv[1:]]
    figure = Figure(figsize=(8, 2.1), layout="constrained")
    for axes, (case, title) in zip(figure.subplots(1, 2, sharey=True), TITLES.items(), strict=True):
        seconds = [{name: median(result["seconds"]) for name, result in run[case].items()} for run in runs]
        ratios = [median(each[name] / each["Sennit"] for each in seconds) for name in ("Sennit", *PEERS)]
        bars = axes.barh(["Sennit", *PEERS], ratios, color=["#2166ac"] + ["#aab3bf"] * len(PEERS))
        axes.bar_label(bars, fmt="%.2f", padding=4)
        axes.set(title=title, xlim=(0, 1.15 * max(ratios)), ylim=(len(PEERS) + 0.6, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Time of a training step, as a multiple of Sennit's (two CPU ranks, fp32)", fontsize=10)
    figure.savefig(Path(__file__).parents[1] / "docs/images/speed.png", dpi=110)


if __name__ == "__main__":
    main()
