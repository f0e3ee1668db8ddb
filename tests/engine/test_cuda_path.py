"""The engine's CUDA branches, on the stand-in GPU."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import reference
import sennit
from collective_order import replay
from families import BALANCED, awkward_batches, deep, ragged_batch, tiny_model
from harness import on_ranks
from parity import SCHEDULES, TOLERANCE, assert_parity, record, train_reference
from runs import column, command, run_on_stand_in, write_inputs
from sennit.kernels.experts.grouped import GroupedBackend
from sennit.model.speed.host_checks import HostChecks
from stand_in import StandIn

BF16 = TOLERANCE["bf16"], 0.02


@pytest.mark.parametrize(("schedule", "zero"), list(itertools.product(SCHEDULES, range(4))))
@pytest.mark.sweep(15)
def test_each_schedule_and_zero_stage_in_an_order_that_nccl_takes(schedule, zero):
    model = deep("mixtral", 4 if schedule == "interleaved" else 2, tie_word_embeddings=True)
    options = {"schedule": schedule, "zero": zero, "recompute": zero % 2 == 1}
    assert_parity(model, 4, [ragged_batch(7, 6)], stand_in=True, ep=2, pp=2, clip=0.5, **options)


@pytest.mark.parametrize("zero", [3, 2, 1, 0])
@pytest.mark.sweep(4)
def test_bf16_with_replicas_of_experts_and_recomputation(zero):
    model, batches = partial(tiny_model, "gpt_oss", num_experts_per_tok=8), [ragged_batch(9, 12, 1)]
    options = {"precision": "bf16", "micro_batch": 2, "recompute": True, "zero": zero}
    assert_parity(model, 4, batches, stand_in=True, bounds=BF16, ep=2, **options)


def train_with_moves(every):
    model = tiny_model("deepseek_v3", first_k_dense_replace=0)
    options = {"ep": 2, "precision": "bf16", "recompute": True, "balance": "bias", "rebalance_every": every}
    spy = mock.patch.object(GroupedBackend, "backward", autospec=True, side_effect=GroupedBackend.backward)
    with StandIn() as gpu, spy as path:
        engine = sennit.parallelize(model, reference.sgd(model), **options)
        before = [layer.placement for layer in engine._step.rebalancer._layers]
        steps = record(engine, [ragged_batch(4, 9)] * 2)
    assert path.call_count == 4
    return steps, before != [layer.placement for layer in engine._step.rebalancer._layers], gpu.collectives.batches


def test_experts_move_on_the_grouped_path():
    moving, staying = (on_ranks(train_with_moves, 2, every) for every in (1, None))
    assert moving[0][1] and not staying[0][1] and replay([calls for *_, calls in moving])
    reference.assert_equal_steps(moving[0][0], staying[0][0], *BF16)


def packed(batch):
    return {"input_ids": batch["input_ids"], "labels": batch["input_ids"], "position_ids": torch.arange(9)[None] % 5}


def waits_in_a_step(family, options, form=dict, capability=(9, 0)):
    model = tiny_model(family, **BALANCED)
    with StandIn(capability) as gpu:
        engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters()), precision="bf16", clip=1.0, **options)
        for seed in range(2):
            gpu.reset()
            engine.step(form(ragged_batch(8, 9, seed)), local=form is packed)
    return gpu.waits


@pytest.mark.parametrize(("family", "form"), [("granitemoe", dict), ("qwen3_moe", packed), ("gpt_oss", dict)])
@pytest.mark.sweep(2)
def test_a_step_waits_once_for_each_layer_and_pass_and_twice_besides(family, form):
    layers, passes = 2, 4 if form is packed else 2
    for waits in on_ranks(waits_in_a_step, 2, family, {"ep": 2, "micro_batch": 2}, form):
        assert sum("exchange.py" in wait for wait in waits) == layers * passes == len(waits) - 2, waits


def test_without_an_exchange_only_cards_with_no_grouped_kernel_wait_in_a_layer():
    assert len(waits_in_a_step("qwen3_moe", {"micro_batch": 4}, packed)) == 2
    on_a100 = waits_in_a_step("qwen3_moe", {"micro_batch": 8}, capability=(8, 0))
    assert sum("grouped_mm" in wait for wait in on_a100) == 6 * 2 == len(on_a100) - 2


def test_a_mask_that_the_model_has_changed_is_asked_about_on_the_device():
    with StandIn() as gpu:
        on_host = {"mask": torch.ones(2, 3, dtype=torch.int64)}
        mask = on_host["mask"].to("cuda", non_blocking=True)
        with HostChecks([]).until_first_block({"mask": mask}, on_host):
            assert mask.bool().all() and not gpu.waits
            mask[0].zero_()
            assert not mask.bool().all() and len(gpu.waits) == 1


def needs_a_gpu(module, query, key, value, _mask, **keywords):
    assert query.is_cuda and query.dtype == torch.bfloat16, "Flash attention takes only 16 bits, on a GPU."
    return sdpa_attention_forward(module, query, key, value, None, **keywords)


def train_with_flash_attention(make_model, batches, options):
    model = make_model()
    model.config._attn_implementation = "flash_attention_2"
    with StandIn(), mock.patch.dict(AttentionInterface._global_mapping, flash_attention_2=needs_a_gpu):
        return record(sennit.parallelize(model, reference.sgd(model), precision="bf16", **options), batches)


def test_a_pipeline_takes_an_attention_kernel_that_runs_only_on_a_gpu():
    model, batches = partial(tiny_model, "mixtral", num_experts_per_tok=8), awkward_batches()[:1]
    steps = on_ranks(train_with_flash_attention, 4, model, batches, {"pp": 2, "tp": 2})[0]
    reference.assert_equal_steps(steps, train_reference(model, batches, {}), *BF16)


class Noisy(nn.Linear):
    def forward(self, hidden, debug):
        return super().forward(F.dropout(hidden, 0.5))


class CalledByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Noisy(8, 8), Noisy(8, 8)])

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden=hidden, debug=False)
        return hidden.square().mean()


def test_recomputation_repeats_the_devices_dropout_in_a_block_that_gets_only_keywords():
    gradients = []
    for recompute in (False, True):
        model, batch = CalledByKeyword(), {"hidden": torch.ones(4, 8)}
        with StandIn():
            engine = sennit.parallelize(model, reference.sgd(model), recompute=recompute)
            engine.forward_backward(batch)
            gradients.append(engine.full_gradients())
    reference.assert_equal_tensors(*gradients, tolerance=0)


@pytest.mark.parametrize("adapter", [["--lora-rank", "8"], []], ids=["LoRA", "all weights"])
@pytest.mark.sweep(2)
def test_the_command_trains_saves_resumes_and_exports_with_a_gpus_defaults(adapter, tmp_path):
    inputs, out = write_inputs(tmp_path), tmp_path / "out"
    tiny_model("granitemoe", vocab_size=256).bfloat16().save_pretrained(inputs / "model")
    for steps in ("3", "5"):
        flags = "--ep", "2", "--steps", steps, "--batch", "10", "--save-every", "2", "--save-in-background", *adapter
        assert replay([calls for calls, _ in on_ranks(run_on_stand_in, 2, command(inputs, out, *flags))])
    losses = column(out, "loss")
    assert len(losses) == 5 and losses[-1] < losses[0] and list((out / "model").glob("*.safetensors"))
