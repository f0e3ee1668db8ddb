"""`sennit bench --kernel-table`: what each kernel's trial finds on this GPU, at this model's widths."""

import math
from dataclasses import asdict, dataclass, replace
from itertools import groupby

from sennit.bench.job import adamw, join
from sennit.bench.ours import open_with_random_weights
from sennit.bench.settings import BenchSettings
from sennit.engine import parallelize
from sennit.errors import OptionError
from sennit.kernels.selection.choice import Selection, describe
from sennit.model.lora import add_lora
from sennit.options import Options
from sennit.train.settings import TrainOptions


@dataclass(frozen=True)
class KernelTrial:
    operation: str
    candidate: str
    verdict: str
    milliseconds: float | None
    is_chosen: bool


@dataclass(frozen=True)
class KernelTrials:
    gpu: str
    trials: list[KernelTrial]

    def __str__(self) -> str:
        lines = [f"Kernels on the {self.gpu}. A star marks the one that kernels='auto' takes."]
        width = max((len(each.candidate) for each in self.trials), default=0)
        for operation, trials in groupby(self.trials, lambda each: each.operation):
            lines += ["", operation]
            lines += [f"  {'*' if each.is_chosen else ' '} {each.candidate:{width}}  {each.verdict}" for each in trials]
        return "\n".join(lines)


def try_kernels(settings: BenchSettings, asked: TrainOptions) -> KernelTrials:
    """The verdicts replace those in the cache, so later runs take the same choice."""
    world = join()
    if world.device.type != "cuda":
        raise OptionError("--kernel-table tries kernels on a GPU, and this machine has none. Leave it out.")
    with world.together():
        model = open_with_random_weights(settings)
        model = add_lora(model, settings.lora_rank) if settings.lora_rank else model
    options = replace(Options(**asked.keywords("cuda")), kernels="torch")
    engine = parallelize(model, adamw(model), **asdict(options))
    selection = Selection(engine._selection.table, "auto", world)
    selection.choose(afresh=True, seconds=math.inf)
    trials = []
    for operation, candidates in selection.candidates.items():
        for candidate in candidates:
            verdict = selection.verdict(operation, candidate)
            milliseconds = verdict.milliseconds if verdict.outcome == "right" else None
            is_chosen = candidate == selection.chosen[operation]
            trials.append(KernelTrial(str(operation), candidate.name, describe(verdict), milliseconds, is_chosen))
    return KernelTrials(selection.gpus[0].name, trials)
