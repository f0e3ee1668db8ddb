"""Grows a real dense model into an MoE model, and trains that."""

import shutil
from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from transformers import AutoModelForCausalLM, AutoTokenizer

from runs import column
from sennit.cli import main
from sennit.train.demo import reference_text

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M"
RECIPE = "--nproc 2 --ep 2 --steps 8 --batch 4 --seq-len 64 --lr 1e-4 --balance layer --micro-batch 2 --held-out 8"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")
    assert main(["upcycle", SMOL, "--experts", "8", "--top-k", "2", "--out", str(folder / "moe")]) == 0
    yield folder
    shutil.rmtree(folder)  # It takes gigabytes.


class StayInFp64(TorchFunctionMode):
    """transformers takes norms and the routers' softmax in fp32, even in a model that is fp64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        args, kwargs = tree_map(lambda each: torch.float64 if each is torch.float32 else each, (args, kwargs or {}))
        return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **kwargs)


@torch.no_grad()
def logits(name, dtype):
    ids = AutoTokenizer.from_pretrained(name)(reference_text()[:500], return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, experts_implementation="eager")
    with StayInFp64() if dtype == torch.float64 else nullcontext():
        return model(ids).logits.double()


def test_it_starts_as_the_dense_model(folder):
    """In fp32, rounding alone moves single logits of this model by about 1e-4, so those are compared in fp64."""
    moe, dense = ([logits(name, dtype) for dtype in (torch.float32, torch.float64)] for name in (folder / "moe", SMOL))
    in_fp32, in_fp64, rounding = ((a - b).abs().max() for a, b in (*zip(moe, dense, strict=True), dense))
    relative = (moe[0] - dense[0]).norm() / dense[0].norm()
    print(f"fp32: {in_fp32:.1e} at most, {relative:.1e} in norm. fp64: {in_fp64:.1e}. Dense alone: {rounding:.1e}")
    assert in_fp64 <= 1e-8 and relative <= 1e-4


def test_its_experts_part_ways_and_it_learns(folder):
    (folder / "text.txt").write_text(reference_text()[:30000], encoding="utf-8")
    places = [str(folder / "moe"), str(folder / "text.txt"), "--out", str(folder / "run")]
    assert main(["train", *places, *RECIPE.split()]) == 0
    before, after = column(folder / "run", "held_out_loss")
    layers = AutoModelForCausalLM.from_pretrained(folder / "run/model").model.layers
    distinct = [len(layer.mlp.experts.down_proj.flatten(1)[:, :256].unique(dim=0)) for layer in layers]
    print(f"Held-out loss {before:.3f} before, {after:.3f} after. Distinct experts by layer: {distinct}")
    assert after < before and min(distinct) > 1
