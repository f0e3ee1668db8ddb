"""TRL's trainers, on Sennit. They take TRL's configs and data, and then any keywords of `parallelize`.

TRL's own code prepares and collates the data, and computes DPO's losses. `compat/transformers/` has the step.
"""

from trl import DPOConfig, SFTConfig

from sennit.compat.trl.dpo import DPOTrainer
from sennit.compat.trl.sft import SFTTrainer

__all__ = ["DPOConfig", "DPOTrainer", "SFTConfig", "SFTTrainer"]
