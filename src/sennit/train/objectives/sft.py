"""Supervised fine-tuning, and pre-training: the model's own loss on the data's tokens."""

import math

from sennit.train.objectives.base import Objective

LARGEST_EXPONENT = 700
"""`math.exp` overflows a little above it."""


class Sft(Objective):
    shown_metrics = ("loss", "perplexity")

    def held_out_metrics(self, means: dict[str, float]) -> dict[str, float]:
        return means | {"perplexity": math.inf if means["loss"] > LARGEST_EXPONENT else math.exp(means["loss"])}
