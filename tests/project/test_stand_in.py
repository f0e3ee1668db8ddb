"""The stand-in GPU and the order check catch what they are there to catch."""

import pytest
import torch
import torch.distributed as dist

import reference
import sennit
from collective_order import OrderError, replay
from families import ragged_batch, tiny_model
from harness import on_ranks
from stand_in import DeviceMix, StandIn


def test_it_refuses_a_mix_and_counts_waits_and_bytes():
    with StandIn() as gpu:
        values = torch.ones(256, device="cuda")
        doubled = values * torch.tensor(2.0)
        assert doubled.is_cuda and gpu.bytes == 2048 and not gpu.waits
        for mixed in (lambda: values + torch.ones(256), values.numpy, lambda: torch.ones(256)[values.long()]):
            with pytest.raises(DeviceMix):
                mixed()
        assert doubled.sum().item() == 512 and len(values[values > 0]) == 256 and not doubled.cpu().is_cuda
        torch.ones(1).to("cuda", non_blocking=True), torch.ones(1).to("cuda"), torch.tensor([1], device="cuda")
        assert len(gpu.waits) == 5 and all("test_stand_in.py" in wait for wait in gpu.waits)
        del doubled
        assert gpu.bytes == 1024 and gpu.peak_bytes > 2048
    assert not values.is_cuda


def test_the_device_has_a_generator_of_its_own():
    with StandIn():
        torch.manual_seed(1)
        state, first = torch.get_rng_state(), torch.rand(4, device="cuda")
        assert torch.get_rng_state().equal(state) and not torch.rand(4, device="cuda").equal(first)


def step_with(plant):
    model = tiny_model("mixtral")
    with StandIn() as gpu:
        engine = sennit.parallelize(model, reference.sgd(model), ep=2)
        step = engine._step
        model.model.norm.register_forward_hook(lambda _, __, output: PLANTS[plant](output, step))
        engine.step(ragged_batch(2, 5))
    return gpu.collectives.batches


def sums(output, step, swapped):
    """gloo runs both at once, so their order does not matter to it."""
    groups = [step.parallel.groups.along("dp").handle, step.world.everyone.handle]
    ordered = groups[::-1] if swapped and dist.get_rank() else groups
    for work in [dist.all_reduce(output.new_ones(3), group=group, async_op=True) for group in ordered]:
        work.wait()


def sends_first(output, step):
    peer = 1 - dist.get_rank()
    for work in [dist.isend(output.new_ones(3), peer), dist.irecv(output.new_empty(3), peer)]:
        work.wait()


PLANTS = {
    "host tensor": lambda output, _: output * torch.ones(output.shape[-1]),
    "host tensor in a collective": lambda output, step: (
        output * step.parallel.groups.along("dp").all_reduce(torch.ones(()))
    ),
    "same order": lambda output, step: sums(output, step, swapped=False),
    "swapped collectives": lambda output, step: sums(output, step, swapped=True),
    "both send first": sends_first,
}


@pytest.mark.parametrize("plant", ["host tensor", "host tensor in a collective"])
def test_a_planted_host_tensor_is_caught(plant):
    with pytest.raises(sennit.RankError, match="DeviceMix.*host"):
        on_ranks(step_with, 2, plant)


@pytest.mark.parametrize("plant", ["swapped collectives", "both send first"])
def test_an_order_that_gloo_takes_and_nccl_does_not_is_caught(plant):
    with pytest.raises(OrderError, match="wait for each other"):
        replay(on_ranks(step_with, 2, plant))


def test_calls_of_other_sizes_do_not_pair():
    first, second = on_ranks(step_with, 2, "same order")
    assert replay([first, second]) == len(first)
    second[-1] = [second[-1][0]._replace(payload=())]
    with pytest.raises(OrderError, match="differ"):
        replay([first, second])
