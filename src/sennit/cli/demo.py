"""`sennit demo`."""

from pathlib import Path

from sennit.train.demo import STEPS, run_demo


def demo(*, out: Path | None = None, steps: int = STEPS, overwrite: bool = False) -> int:
    """Train a small Mixture-of-Experts model on two ranks, with no download, and print a sample.

    Parameters
    ----------
    out
        The run folder. By default the first of runs/demo, runs/demo-2 and so on that does not exist.
    steps
        Optimizer steps.
    overwrite
        Replace the run that the folder holds.
    """
    return run_demo(out, steps, overwrite)
