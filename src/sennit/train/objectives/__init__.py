"""What `sennit train --objective` can learn. The rest of the trainer knows only the class `Objective`.

To add one, write a subclass in a file here, list it below, and add its name to `ObjectiveName` in `data/options.py`.
"""

from sennit.errors import OptionError
from sennit.train.objectives.base import Objective
from sennit.train.objectives.distill import Distill
from sennit.train.objectives.dpo import Dpo
from sennit.train.objectives.sft import Sft
from sennit.train.settings import Job, Settings

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "distill": Distill}


def objective_of(job: Job) -> Objective:
    """Refuses the options of an objective that was not chosen."""
    for name, kind in OBJECTIVES.items():
        is_given = any(getattr(job.settings, option) != getattr(Settings, option) for option in kind.own_options)
        if is_given and name != job.data.objective:
            flags = " and ".join(f"--{option.replace('_', '-')}" for option in kind.own_options)
            verb, pronoun = ("is", "it") if len(kind.own_options) == 1 else ("are", "them")
            raise OptionError(f"{flags} {verb} for --objective {name}. Add that, or leave {pronoun} out.")
    return OBJECTIVES[job.data.objective](job.settings)
