"""Offload changes where things wait, and nothing else."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

import reference
import sennit
from checkpoint_cases import start, whole_state
from families import awkward_batches, deep, ragged_batch, tiny_model
from harness import on_ranks
from parity import TOLERANCE, assert_parity
from sennit.compat import deepspeed
from sennit.model.lora import add_lora
from sennit.optim import LeanAdamW
from sennit.options import OFFLOADS, Options
from sennit.plan.anatomy import Anatomy
from sennit.plan.search import estimate
from sennit.plan.workload import Speeds, Workload
from stand_in import StandIn

KINDS = [list(kinds) for size in (3, 1, 2) for kinds in itertools.combinations(OFFLOADS, size)]
LAYOUTS = [
    (1, {"micro_batch": 2}),
    (2, {"ep": 2}),
    (4, {"ep": 2, "zero": 3, "recompute": True}),
    (4, {"tp": 2, "pp": 2, "ep": 2, "schedule": "zero-bubble"}),
    (2, {"zero": 0}),
]


def half_frozen(family):
    model = deep(family, 3, tie_word_embeddings=True)()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in ("0.mlp.experts", "1.self_attn.q_proj")))
    return model


@pytest.mark.parametrize("stand_in", [True, False])
@pytest.mark.parametrize(("ranks", "options"), LAYOUTS)
@pytest.mark.parametrize("offload", KINDS, ids="+".join)
@pytest.mark.sweep(51)
def test_gradients_and_weights_equal_one_processs(offload, ranks, options, stand_in):
    stand_in = stand_in and ranks > 1
    assert_parity(partial(half_frozen, "qwen3_moe"), ranks, stand_in=stand_in, offload=offload, clip=0.5, **options)


@pytest.mark.parametrize("offload", KINDS[:3], ids="+".join)
@pytest.mark.sweep(3)
def test_in_bf16_with_experts_that_move(offload):
    model = partial(tiny_model, "gpt_oss", num_experts_per_tok=8)
    options = {"precision": "bf16", "ep": 2, "rebalance_every": 1, "micro_batch": 2, "offload": offload}
    assert_parity(model, 2, [ragged_batch(9, 12, 1)] * 2, stand_in=True, bounds=(TOLERANCE["bf16"], 0.02), **options)


def broken_and_unbroken(folder, offload):
    model, batches = deep("mixtral", 2, attention_dropout=0.2), awkward_batches()
    options = {"ep": 2, "offload": offload, "precision": "bf16", "clip": 0.5, "rebalance_every": 1}
    with StandIn():
        unbroken, resumed = start(model, **options), start(model, scrambled=True, **options)
        unbroken.step(batches[0])
        unbroken.save(folder, background=True)
        reports = [unbroken.step(batch) for batch in batches[1:]]
        unbroken.wait_for_save()
        resumed.load(folder)
        assert [resumed.step(batch) for batch in batches[1:]] == reports
        return whole_state(resumed), whole_state(unbroken)


@pytest.mark.parametrize("offload", KINDS[:4], ids="+".join)
@pytest.mark.sweep(4)
def test_a_resume_is_bit_for_bit(offload, tmp_path):
    reference.assert_equal_tensors(*on_ranks(broken_and_unbroken, 2, tmp_path, offload)[0], tolerance=0)


def test_a_step_that_is_not_finite_is_skipped_and_leaves_no_trace():
    batch, states = ragged_batch(2, 6), []
    for is_poisoned in (True, False):
        engine = start(partial(tiny_model, "mixtral"), offload=OFFLOADS)
        if is_poisoned:
            with engine.model.model.norm.register_forward_hook(lambda *call: call[-1] * torch.inf):
                assert engine.step(batch).skipped
        engine.step(batch)
        states.append(whole_state(engine))
    reference.assert_equal_tensors(*states, tolerance=0)


def planned_and_used(lora, optimizer, **settings):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 16, "num_experts_per_tok": 4}
    sizes |= {"vocab_size": 512, "num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 4}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes)).bfloat16()
    model, settings = add_lora(model, 8) if lora else model, settings | {"precision": "bf16", "micro_batch": 2}
    ranks, ids = settings.get("ep", 1), torch.randint(512, (8, 128))
    task = Workload(ranks, ranks, 2**40, 8, 128, "cuda", Speeds.usual("cuda", "bf16"))
    options = Options(**settings)
    planned = sum(estimate(Anatomy(model, task, options, torch.bfloat16), task, options, optimizer).memory)
    with StandIn() as gpu:
        make = LeanAdamW if optimizer == "lean-adamw" else torch.optim.AdamW
        engine = sennit.parallelize(model, make(model.parameters()), **settings)
        for _ in range(2):
            gpu.reset()
            engine.step({"input_ids": ids, "labels": ids})
    return planned, gpu.peak_bytes


@pytest.mark.parametrize(
    ("lora", "optimizer", "settings"),
    [
        *((False, "adamw", {"offload": kinds}) for kinds in (*KINDS, [])),
        (False, "adamw", {"offload": ["optimizer"], "ep": 2}),
        (False, "adamw", {"offload": OFFLOADS, "ep": 2}),
        (False, "lean-adamw", {}),
        (True, "adamw", {"offload": ["weights"]}),
        (True, "adamw", {"offload": ["optimizer"], "quantize": "nf4", "recompute": True}),
    ],
    ids=str,
)
@pytest.mark.sweep(14)
def test_the_plan_knows_the_devices_bytes(lora, optimizer, settings):
    planned, used = on_ranks(partial(planned_and_used, lora, optimizer, **settings), settings.get("ep", 1))[0]
    print(f"Planned {planned / 2**20:.1f} MiB and used {used / 2**20:.1f}: {planned / used - 1:+.0%}")
    assert planned == pytest.approx(used, rel=0.15)


def test_too_little_host_memory_is_said_before_the_model_is_touched():
    model = tiny_model("mixtral")
    with (
        mock.patch("sennit.engine.start_checks.host_memory", return_value=10**5),
        pytest.raises(sennit.LayoutError, match="GiB of host memory"),
    ):
        sennit.parallelize(model, reference.sgd(model), offload=["optimizer"])
    assert sennit.parallelize(model, reference.sgd(model), offload=["optimizer"]).step(ragged_batch(2, 5)).loss > 0


@pytest.mark.parametrize(("offload", "message"), [("optimizer", "must be a list"), (["optimiser"], "not a choice")])
def test_a_mistyped_offload_is_refused(offload, message):
    with pytest.raises(sennit.OptionError, match=message):
        Options(offload=offload)


def deepspeed_losses(zero):
    model, batch, losses = tiny_model("llama"), ragged_batch(2, 6), []
    config = {"train_batch_size": 4, "optimizer": {"type": "Adam"}, "zero_optimization": zero}
    with StandIn():
        engine, optimizer, *_ = deepspeed.initialize(model=model, config=config)
        for _ in range(3):
            losses.append(float(engine.backward(engine(**batch, use_cache=False).loss).detach()))
            engine.step()
        return losses, {each.device.type for each in optimizer.param_groups[0]["params"]}


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.sweep(2)
def test_deepspeeds_offload_keys_are_honoured(stage):
    keys = dict.fromkeys(["offload_optimizer", "offload_param"], {"device": "cpu", "pin_memory": True})
    offloaded, plain = (on_ranks(deepspeed_losses, 2, {"stage": stage} | each)[0] for each in (keys, {}))
    assert offloaded == (pytest.approx(plain[0], rel=1e-5), {"cpu"}) and plain[1] == {"cuda"}
