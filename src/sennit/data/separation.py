"""Finds out, by trial, whether a model keeps the documents of a packed sequence apart."""

from typing import Any

import torch

from sennit.model.shrink import seeded_model, shrink
from sennit.model.traits import training_keywords

FIRST, SECOND = 5, 6


def can_separate_documents(model: Any) -> bool:
    """Whether restarting `position_ids` gives each document what it would get alone. `model` needs no weights."""
    attention = model.config._attn_implementation
    if attention not in ("eager", "sdpa"):
        return False  # The others do not run in a trial on the CPU.
    try:
        small: Any = seeded_model(shrink(model.config)).eval()
        small.set_attn_implementation(attention)
        with torch.enable_grad():
            return _passes_trial(small)
    except Exception:  # A model that cannot be shrunk, or takes no positions, fails in a way of its own.
        return False


def _passes_trial(model: Any) -> bool:
    keywords, embedded = training_keywords(model), []
    ids = torch.arange(3, 3 + 2 * (FIRST + SECOND)).view(2, -1)
    positions = torch.cat([torch.arange(FIRST), torch.arange(SECOND)]).repeat(2, 1)
    alone = model(input_ids=ids[:, FIRST:], **keywords).logits
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: embedded.append(output))
    packed = model(input_ids=ids, position_ids=positions, **keywords).logits[:, FIRST:]
    # With random weights a leak can be as small as rounding. Its gradient is still not zero.
    (gradient,) = torch.autograd.grad(packed.square().sum(), embedded[0])  # [rows, length, hidden]
    return not gradient[:, :FIRST].any() and bool((packed - alone).norm() <= 1e-4 * alone.norm())
