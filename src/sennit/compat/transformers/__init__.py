"""A `transformers.Trainer` script runs on Sennit with this import in place of its own.

It is a subclass, and transformers' own code runs the loop, the schedules, the callbacks and the metrics. Only the step,
the save and the load are Sennit's. The result is that of transformers' Trainer in one process, with as many times the
`gradient_accumulation_steps` as there are ranks here.
"""

from sennit.compat.transformers.trainer import Trainer

__all__ = ["Trainer"]
