"""What goes wrong only on a GPU, or only with a package that a GPU's user has."""

from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import reference
import sennit
from families import ragged_batch, tiny_model
from installed_families import sample_config
from packed import assert_documents_equal, packed_batch
from sennit.probe.shrink import seeded_model, shrink
from stand_in import StandIn


def small_model(family):
    return seeded_model(shrink(sample_config(family), ep=2, tp=2, layers=2))


@pytest.mark.parametrize(
    ("family", "batch", "is_allowed"),
    [
        ("mixtral", ragged_batch(3, 9), False),
        ("gpt_oss", packed_batch([5, 7, 3], [4, 11]), False),
        ("gpt_oss", {"input_ids": (ids := torch.ones(1, 1024, dtype=torch.int64)), "labels": ids}, True),
    ],
    ids=["padded", "packed", "a steady length"],
)
def test_cudnn_attention_meets_only_shapes_that_come_again(family, batch, is_allowed):
    settings = {"layer_types": ["full_attention"]} if family == "gpt_oss" else {}
    model, seen = tiny_model(family, num_hidden_layers=1, **settings), set()

    def attend(*args, real=F.scaled_dot_product_attention, **kwargs):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*args, **kwargs)

    with StandIn():
        engine = sennit.parallelize(model, reference.sgd(model), recompute=True)
        engine.step(batch)
        with mock.patch.object(F, "scaled_dot_product_attention", attend):
            engine.step(batch)
    assert seen == {is_allowed} and torch.backends.cuda.cudnn_sdp_enabled()


def test_under_offload_the_clipping_scale_is_made_on_the_host():
    model, places = tiny_model("mixtral", num_hidden_layers=1), []
    with StandIn() as gpu:
        optimizer = torch.optim.AdamW(model.parameters())
        engine = sennit.parallelize(model, optimizer, offload=["optimizer"], clip=1e-3)
        optimizer.register_step_pre_hook(lambda *_: places.append(gpu.place(optimizer.grad_scale)))
        engine.step(ragged_batch(2, 5))
    assert places == ["host"]


@pytest.mark.parametrize(("family", "has_plain_rope"), [("qwen3_moe", True), ("gpt_oss", True), ("cohere", False)])
def test_only_the_plain_formulas_are_fused(family, has_plain_rope):
    """Cohere turns neighbouring columns, and its norms subtract the mean."""
    model = tiny_model(family) if has_plain_rope else small_model(family)
    with StandIn():
        kernels = sennit.parallelize(model, reference.sgd(model)).kernels
    operations = {name.partition(" (")[0] for name in kernels}
    assert operations & {"RoPE", "RMS norm"} == ({"RoPE", "RMS norm"} if has_plain_rope else set())


@pytest.mark.skipif(not find_spec("fla"), reason="not installed: flash-linear-attention")
@pytest.mark.slow
def test_packed_documents_stay_apart_with_flash_linear_attention_installed():
    assert_documents_equal(partial(small_model, "qwen3_next"), 2, cp=2)
