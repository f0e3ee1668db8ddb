"""Every family trains in bf16, can be planned for, and takes the adapters of `--lora-rank`."""

import copy

import pytest
import torch

import reference
import sennit
from families import ragged_batch
from installed_families import moe_families, sample_config
from sennit.model.lora import add_lora
from sennit.options import Options
from sennit.plan.anatomy import Anatomy
from sennit.plan.search import best_layouts
from sennit.plan.workload import Speeds, Workload
from sennit.probe.shrink import seeded_model, shrink

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[*moe_families(), "gpt2", "phi3", "gemma3_text"])
def config(request):
    return shrink(sample_config(request.param), ep=2, tp=2, layers=2)


def test_bf16_gives_about_the_loss_of_fp32(config):
    model, ids = seeded_model(config).eval(), ragged_batch(2, 9)["input_ids"]
    logits = model(input_ids=ids, use_cache=False).logits
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    report = sennit.parallelize(model, reference.sgd(model), precision="bf16").step({"input_ids": ids, "labels": ids})
    assert report.loss == pytest.approx(expected.item(), rel=0.02) and not report.skipped


def test_a_plan_is_found(config):
    task, options = Workload(4, 4, 2**34, 8, 32, "cuda", Speeds.usual("cuda", "bf16")), Options(precision="bf16")
    found = best_layouts(Anatomy(sennit.open_model(config), task, options, torch.bfloat16), task, options, 9)
    assert len(found) > 1 and all(min(each.memory) >= 0 and each.memory.weights > 0 for each in found)


def test_adapters_give_stock_pefts_gradients(config):
    stock, ids = add_lora(seeded_model(config), 2).eval(), ragged_batch(2, 9)["input_ids"]
    trainable = {name: parameter for name, parameter in stock.named_parameters() if parameter.requires_grad}
    for parameter in trainable.values():
        parameter.detach().normal_(std=0.05)
    model = copy.deepcopy(stock)
    engine = sennit.parallelize(model, reference.sgd(model), balance="none")
    engine.forward_backward({"input_ids": ids, "labels": ids})
    logits = stock(input_ids=ids, use_cache=False).logits
    torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
    expected = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in trainable.items()}
    reference.assert_equal_tensors(engine.full_gradients(), expected)
