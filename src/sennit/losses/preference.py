"""Direct preference optimisation, as a `token_loss_fn`. Rows come in pairs, with the chosen answer first."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from sennit.batching.batch import IGNORED, Batch


@dataclass(frozen=True)
class PreferenceLoss:
    """The batch has `reference_log_probs`: for each row, the reference model's sum over its labels."""

    beta: float = 0.1
    kind: str = "sigmoid"

    def __call__(self, log_probs: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        ratios = log_probs.sum(dim=1) - batch["reference_log_probs"]  # [rows]
        chosen, rejected = self.beta * ratios.detach().view(-1, 2).T
        if self.kind != "sigmoid":
            ratios = ratios / (batch["labels"] != IGNORED).sum(dim=1).clamp(min=1)
        lead = ratios[0::2] - ratios[1::2]
        losses = (lead - 1 / (2 * self.beta)).square() if self.kind == "ipo" else -F.logsigmoid(self.beta * lead)
        sums = {"margin": chosen - rejected, "accuracy": chosen > rejected, "chosen_reward": chosen}
        return losses.sum(), {name: each.sum() for name, each in sums.items()}


def count_pairs(batch: Batch) -> int:
    return len(batch["input_ids"]) // 2
