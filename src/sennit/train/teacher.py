"""Opens and lays out the teacher of a distillation."""

import hashlib
from pathlib import Path
from typing import Any

from sennit.core.world import World
from sennit.data.opening import digest
from sennit.engine import Engine, parallelize
from sennit.errors import ModelError
from sennit.files.adapters import ADAPTER_FILE
from sennit.files.opening import open_model
from sennit.model.origin import find_origins
from sennit.model.structure import find_experts
from sennit.train.model import base_of, require_trainable
from sennit.train.settings import Settings
from sennit.train.target import open_tokenizer

SHARED = ("tp", "pp", "cp", "zero", "precision", "order", "kernels", "schedule")


def open_teacher(settings: Settings, tokenizer: Any, vocabulary: int) -> Any:
    """`tokenizer` and `vocabulary` are the student's."""
    name, trusts = str(settings.teacher), settings.trust_remote_code
    model = open_model(name, trust_remote_code=trusts, attn_implementation=settings.attn_implementation)
    require_trainable(stock := base_of(model), name, settings.seq_len)
    theirs = open_tokenizer(stock.name_or_path, None, trusts, None).get_vocab()
    for token, number in tokenizer.get_vocab().items():
        if theirs.get(token) != number:
            raise ModelError(
                f"The token {token!r} is {number} for {settings.model}, but {theirs.get(token, 'unknown')} for {name}. "
                "Choose a teacher with the same tokenizer."
            )
    # The tokens are the same, so the two differ at most in spare rows, which no text has.
    if len(stock.get_input_embeddings().weight) != vocabulary:
        stock.resize_token_embeddings(vocabulary)
    return model


def digest_of(model: Any, name: str, world: World) -> str:
    """A collective. Of all the teacher's weights, since a checkpoint holds none. The ranks share out the files."""
    stock = base_of(model)
    files = {entry.file for entry in find_origins(stock)[stock][0].opened_from.entries}
    files |= {Path(name, ADAPTER_FILE)} if stock is not model else set()
    with world.together():
        mine = [digest(file) for file in sorted(files)[world.rank :: world.size]]
    digests = sorted(each for theirs in world.gather_objects(mine) for each in theirs)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def lay_out_teacher(model: Any, keywords: dict[str, Any]) -> Engine:
    """In the student's layout, which `keywords` give."""
    ep, offload = keywords["ep"] if find_experts(model) else 1, ["weights"] * ("weights" in keywords["offload"])
    return parallelize(model, None, **{name: keywords[name] for name in SHARED}, ep=ep, offload=offload, balance="none")
