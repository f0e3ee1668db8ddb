"""Finds out, by trial, whether a stock model by itself keeps a row's documents, and its padding, apart."""

import copy
from typing import Any

import torch

from sennit.model.shrink import seeded_model, shrink
from sennit.model.traits import training_keywords

FIRST, SECOND = 5, 6
ON_THE_CPU = ("eager", "sdpa")


def small_twin(model: Any) -> Any:
    """The same class, small, with seeded weights and in evaluation mode. `model` needs no weights."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    small: Any = seeded_model(shrink(config)).eval()
    if (attention := model.config._attn_implementation) in ON_THE_CPU:
        small.set_attn_implementation(attention)
    return small


def separates_documents(model: Any) -> bool | None:
    """Whether restarting `position_ids` gives each document what it would get alone. None if no trial can tell."""
    try:
        with torch.enable_grad():
            return _passes_trial(small_twin(model))
    except Exception:  # A model that cannot be shrunk, or takes no positions, fails in a way of its own.
        return None


@torch.no_grad()
def is_swayed_by_padding(model: Any, on_the_left: bool = False) -> bool:
    """Whether padding at a row's end changes its real tokens' logits, as in models that expect it at the start."""
    real = FIRST + SECOND
    ids, mask = torch.arange(3, 3 + 2 * real)[None], (torch.arange(2 * real) < real).long()[None]
    try:
        twin = small_twin(model)
        keywords = training_keywords(twin)
        alone = twin(input_ids=ids[:, :real], attention_mask=mask[:, :real], **keywords).logits
        if on_the_left:
            # As `sennit train` pads: with the token 0.
            ids, mask = (ids * mask).roll(real, 1), mask.roll(real, 1)
        padded = twin(input_ids=ids, attention_mask=mask, **keywords).logits[mask.bool()][None]
    except Exception:  # As above.
        return False
    return bool((padded - alone).norm() > 1e-3 * alone.norm())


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
