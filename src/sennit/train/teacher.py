"""Opens and lays out the teacher of a distillation."""

from typing import Any

from sennit.engine import Engine, parallelize
from sennit.errors import ModelError
from sennit.files.opening import open_model
from sennit.model.origin import find_origins
from sennit.model.structure import find_experts
from sennit.train.model import base_of, require_trainable
from sennit.train.settings import Settings
from sennit.train.target import open_tokenizer

SHARED = ("tp", "pp", "cp", "zero", "precision", "order", "kernels", "schedule")


def open_teacher(settings: Settings, tokenizer: Any) -> Any:
    """`tokenizer` is the student's."""
    name, trusts = str(settings.teacher), settings.trust_remote_code
    model = open_model(name, trust_remote_code=trusts, attn_implementation=settings.attn_implementation)
    require_trainable(stock := base_of(model), name, settings.seq_len)
    if find_origins(stock)[stock][0].files is None:
        raise ModelError(f"The teacher {name} has no weights. Give --teacher a trained model.")
    theirs = open_tokenizer(stock.name_or_path, None, trusts, None).get_vocab()
    for token, number in tokenizer.get_vocab().items():
        if theirs.get(token) != number:
            raise ModelError(
                f"The token {token!r} is {number} for {settings.model}, but {theirs.get(token, 'unknown')} for {name}. "
                "Choose a teacher with the same tokenizer."
            )
    return model


def lay_out_teacher(model: Any, keywords: dict[str, Any]) -> Engine:
    """In the student's layout, which `keywords` give."""
    ep, offload = keywords["ep"] if find_experts(model) else 1, ["weights"] * ("weights" in keywords["offload"])
    return parallelize(model, None, **{name: keywords[name] for name in SHARED}, ep=ep, offload=offload, balance="none")
