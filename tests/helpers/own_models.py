"""A user's own language model on Sennit's MoE layer, and its objective in one process."""

import torch
import torch.nn.functional as F
from torch import nn

from families import VOCABULARY, randomise
from sennit.moe import MoE

HIDDEN = 16


def mlp():
    return nn.Sequential(nn.Linear(HIDDEN, 12), nn.GELU(), nn.Linear(12, HIDDEN))


class Block(nn.Module):
    def __init__(self, moe):
        super().__init__()
        self.norm, self.moe = nn.LayerNorm(HIDDEN), moe

    def forward(self, hidden, mask):
        output, aux_loss, _ = self.moe(self.norm(hidden), mask)
        return hidden + output, aux_loss


class OwnModel(nn.Module):
    """Its layers differ in their kind and number of experts, and in their routers."""

    def __init__(self, own_term=0.0, **router):
        super().__init__()
        torch.manual_seed(0)
        layers = [
            MoE(HIDDEN, 8, width=8, shared_experts=1, scores="sigmoid", groups=2, top_groups=1, **router),
            MoE(HIDDEN, 3, 1, expert=mlp, residual=True, **router),
            MoE(HIDDEN, 5, 3, width=4, renormalize=False, **router),
        ]
        self.embed, self.blocks = nn.Embedding(VOCABULARY, HIDDEN), nn.ModuleList(map(Block, layers))
        self.head, self.own_term = nn.Linear(HIDDEN, VOCABULARY), own_term
        randomise(self)

    def forward(self, input_ids, attention_mask, labels):
        hidden, aux_losses = self.embed(input_ids), []
        for block in self.blocks:
            hidden, aux_loss = block(hidden, attention_mask)
            aux_losses.append(aux_loss)
        loss = F.cross_entropy(self.head(hidden)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return loss + self.own_term * sum(aux_losses) if self.own_term and self.training else loss


def backward_with_routers(model, batch, routers, micro_batch, balance="none", balance_weight=0.0, z_weight=0.0):
    """The documented objective, from each router's logits and choices. Also moves selection biases."""
    seen = []
    hooks = [router.register_forward_hook(lambda *call: seen.append((call[0], call[2]))) for router in routers]
    labels, tokens = (batch["labels"][:, 1:] != -100).sum(), batch["attention_mask"].sum()
    loss, aux_loss, totals = 0.0, 0.0, dict.fromkeys(routers, 0)
    for start in range(0, len(batch["labels"]), micro_batch):
        rows = {key: value[start : start + micro_batch] for key, value in batch.items()}
        seen.clear()
        output, real = model(**rows), rows["attention_mask"].flatten() == 1
        objective = getattr(output, "loss", output) * (rows["labels"][:, 1:] != -100).sum() / labels
        loss += objective.item()
        for router, outputs in seen:
            logits = outputs[0][real]
            choices = next(each for each in outputs if not each.is_floating_point())[real] % logits.shape[1]
            counts = torch.bincount(choices.flatten(), minlength=logits.shape[1])
            totals[router] = totals[router] + counts
            is_sigmoid = hasattr(router, "options") and router.options.scores == "sigmoid"
            scores = logits.sigmoid() if is_sigmoid else logits.exp()
            share = real.sum() / tokens / len(seen)
            switch = len(counts) * (counts / counts.sum() * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
            objective = objective + z_weight * share * logits.exp().sum(1).log().square().mean()
            if balance == "layer":
                aux_loss += (share * switch).item()
                objective = objective + balance_weight * share * switch
        objective.backward()
    for router, counts in totals.items() if balance == "bias" else ():
        next(router.buffers()).add_(0.05 * (counts.double().mean() - counts).sign())
    for hook in hooks:
        hook.remove()
    return loss, aux_loss
