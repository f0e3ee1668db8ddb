"""Whether a row's padding leaves its real tokens' results alone. In some models it reaches them through a mixer."""

from typing import Any

import torch

from sennit.model.traits import training_keywords
from sennit.probe.rule import Unfit, trial
from sennit.probe.twin import small_twin

REAL_TOKENS = 11


@trial
@torch.no_grad()
def ignores_padding(model: Any, on_the_left: bool = False) -> None:
    """If so, the padding may be cut off, and need go to no expert."""
    twin = small_twin(model)
    keywords = training_keywords(twin)
    ids = torch.arange(3, 3 + 2 * REAL_TOKENS)[None]
    mask = (torch.arange(2 * REAL_TOKENS) < REAL_TOKENS).long()[None]
    alone = twin(input_ids=ids[:, :REAL_TOKENS], attention_mask=mask[:, :REAL_TOKENS], **keywords).logits
    if on_the_left:
        # As `sennit train` pads: with the token 0.
        ids = (ids * mask).roll(REAL_TOKENS, 1)
        mask = mask.roll(REAL_TOKENS, 1)
    padded = twin(input_ids=ids, attention_mask=mask, **keywords).logits[mask.bool()][None]
    if not (padded - alone).norm() <= 1e-3 * alone.norm():
        raise Unfit("it gives a row another result when it is padded")
