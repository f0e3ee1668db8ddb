"""Work that the loss does not need is not done, and exchanges run beside the work that is. Results stay the same."""

import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import reference
import sennit
from families import ragged_batch, tiny_model
from harness import on_ranks
from installed_families import sample_config
from parity import assert_parity, train_reference
from sennit.core.weights import skeleton_of
from sennit.kernels.cross_entropy.summed import FusedLoss
from sennit.kernels.experts import looped
from sennit.kernels.experts.grouped import GroupedBackend
from sennit.kernels.experts.looped import OneAtATime
from sennit.kernels.experts.main_grad import MainGrad
from sennit.parallel.expert.dispatchers import all_to_all as dispatcher
from sennit.parallel.expert.dispatchers.exchange import Exchange
from sennit.probe.experts import outputs_that_backward_never_reads
from sennit.probe.shrink import seeded_model, shrink
from stand_in import StandIn


def chats(lengths, width=24, on_left=False):
    """Only the second half of each row has labels."""
    ids, lengths, places = (
        ragged_batch(len(lengths), width)["input_ids"],
        torch.tensor(lengths)[:, None],
        torch.arange(width),
    )
    batch = {
        "attention_mask": (places < lengths).long(),
        "labels": ids.masked_fill((places >= lengths) | (places < lengths // 2), -100),
    }
    return {key: value.flip(1) if on_left else value for key, value in (batch | {"input_ids": ids}).items()}


def work_in(batch, call="forward_backward", **options):
    """The width of the rows that the layers got, and the choices that the experts served in one layer."""
    model, widths = tiny_model("qwen3_moe"), []
    engine = sennit.parallelize(model, reference.sgd(model), **options)
    model.model.layers[0].register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[1]))
    with mock.patch.object(looped, "forward", wraps=looped.forward) as kernel:
        getattr(engine, call)(batch)
    return widths, sum(int(call.args[2].ends[-1]) for call in kernel.call_args_list) // 2


def test_padding_reaches_no_expert_and_whole_columns_of_it_no_layer():
    assert work_in(chats([3, 11])) == ([16], 2 * 14)
    assert work_in(chats([3, 11]), micro_batch=1) == ([8, 16], 2 * 14)


def test_padding_that_something_may_read_is_computed():
    everything, labelled = ([24], 2 * 48), chats([3, 11])
    assert work_in(chats([3, 11]), "predict") == work_in(chats([3, 11], on_left=True)) == everything
    assert work_in(chats([3, 11]), loss_fn=lambda output, _: output.logits.sum()) == everything
    labelled["labels"][0, 20] = 5
    assert work_in(labelled) == ([24], 2 * (20 + 11))


@pytest.mark.parametrize("options", [{"ep": 2, "recompute": True}, {"tp": 2}, {"pp": 2, "recompute": True}], ids=str)
@pytest.mark.sweep(2)
def test_padded_chats_equal_one_process(options):
    labelled = chats([8, 2, 16])
    labelled["labels"][1, 9] = 5
    batches = [chats([3, 11, 7, 16, 15]), chats([5, 9], on_left=True), labelled]
    assert_parity(partial(tiny_model, "qwen2_moe"), 2, batches, micro_batch=2, **options)


def test_on_a_gpu_the_head_gets_only_labelled_tokens_with_no_wait():
    model, batch = tiny_model("llama"), chats([10, 16])
    with StandIn() as gpu, mock.patch.object(FusedLoss, "apply", wraps=FusedLoss.apply) as loss:
        engine = sennit.parallelize(model, reference.sgd(model))
        gpu.reset()
        engine.forward_backward(batch)
        assert len(loss.call_args.args[0]) == 5 + 8 and len(gpu.waits) == 1
        gradients = engine.full_gradients()
    reference.assert_equal_tensors(gradients, train_reference(partial(tiny_model, "llama"), [batch], {})[0].gradients)


@pytest.mark.parametrize(("family", "is_read"), [("qwen2_moe", False), ("granitemoe", False), ("gemma4_text", True)])
def test_a_trial_shows_whether_backward_reads_the_experts_output(family, is_read):
    model = seeded_model(shrink(sample_config(family))).requires_grad_(False)
    assert bool(outputs_that_backward_never_reads(skeleton_of(model)).evidence) != is_read


def test_a_block_that_reads_its_experts_output_is_recomputed_whole():
    assert sennit.verify(sample_config("gemma4_text"), nproc=2, ep=2, recompute=True)


def calls_in_a_step(recompute):
    model, calls = tiny_model("qwen2_moe"), Counter()
    engine = sennit.parallelize(model, reference.sgd(model), ep=2, recompute=recompute)
    with (
        mock.patch.object(Exchange, "combine", autospec=True, side_effect=Exchange.combine) as combine,
        mock.patch.object(Exchange, "plan", wraps=Exchange.plan) as plan,
        mock.patch.object(OneAtATime, "forward", autospec=True, side_effect=OneAtATime.forward) as products,
    ):
        engine.step(ragged_batch(4, 9))
    calls.update(
        combine=combine.call_count,
        plan=plan.call_count,
        down_projections=sum(call.args[0]._stack.shape[1] == 16 for call in products.call_args_list),
    )
    return calls


def test_recomputation_repeats_no_down_projection_no_combine_and_no_wait():
    assert on_ranks(calls_in_a_step, 2, True) == on_ranks(calls_in_a_step, 2, False)


def test_nothing_below_the_first_trainable_weight_gets_a_gradient():
    def operations(pattern):
        model = tiny_model("mixtral", num_hidden_layers=1)
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.endswith(pattern))
        engine = sennit.parallelize(model, reference.sgd(model))
        with FlopCounterMode(display=False) as counter:
            engine.forward_backward(chats([24]))
        return counter.get_total_flops()

    # The norm before the experts needs the gradient of their input, and of the router's.
    assert operations(("down_proj", "post_attention_layernorm.weight")) - operations("down_proj") == 2 * 24 * 32 * (
        2 * 48 + 8
    )


def order_of_events(on_gpu, halves_from=10**6):
    """Of one MoE layer: s for the start of an all-to-all, w for the wait, k for the kernel, g for a weight gradient."""
    model, events, all_to_all = tiny_model("mixtral", num_hidden_layers=1), [], dist.all_to_all_single

    def noting(event, function):
        return lambda *args, **kwargs: events.append(event) or function(*args, **kwargs)

    def started(*args, **kwargs):
        work = all_to_all(*args, **kwargs)
        if work is None or not sys._getframe(1).f_code.co_filename.endswith("exchange.py"):
            return work
        events.append("s")
        return mock.Mock(wait=noting("w", work.wait))

    kind = GroupedBackend if on_gpu else looped
    with (
        StandIn() if on_gpu else nullcontext(),
        mock.patch.multiple(kind, forward=noting("k", kind.forward), backward=noting("k", kind.backward)),
        mock.patch.object(dispatcher, "HALVES_FROM_IF_TRAINED", halves_from),
        mock.patch.object(MainGrad, "add_all", noting("g", MainGrad.add_all)),
        mock.patch.object(dist, "all_to_all_single", started),
    ):
        sennit.parallelize(model, reference.sgd(model), ep=2, precision="bf16").step(ragged_batch(4, 9))
    return "".join(events)


def test_work_lies_between_the_start_of_an_all_to_all_and_the_wait_for_it():
    """In backward the gradients of the hidden states and of the routing weights travel apart."""
    assert on_ranks(order_of_events, 2, False) == ["skwkskw" + "skwksskww"] * 2
    assert on_ranks(order_of_events, 2, True) == ["swksw" + "swkssggww"] * 2


def test_on_a_gpu_one_half_of_many_tokens_travels_while_the_other_is_computed():
    assert on_ranks(order_of_events, 2, True, 0) == ["sswkswksww" + "sswksswkssggggwwww"] * 2
