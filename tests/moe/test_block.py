"""`shard_experts` on a stock block alone."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import sennit
from families import tiny_model
from harness import on_ranks


def mixtral_block():
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_local_experts": 4}
    return tiny_model("mixtral", **sizes).model.layers[0].mlp


def run(block, seed):
    hidden = torch.randn(1, 7, 8, generator=torch.Generator().manual_seed(seed)).requires_grad_()
    logits = []
    with block.gate.register_forward_hook(lambda _, inputs, output: logits.append(output[0])):
        output = block(hidden)
    loss = output.square().sum()
    loss.backward()
    return {"output": output, "logits": logits[0], "loss": loss, "input": hidden.grad, "router": block.gate.weight.grad}


def compare_with_the_original(same_tokens):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    seeds = [0 if same_tokens else other for other in range(ranks)]
    block = sennit.moe.shard_experts(mixtral_block(), dist.group.WORLD)
    torch.testing.assert_close(run(block, seeds[rank]), run(mixtral_block(), seeds[rank]))
    everyone = mixtral_block()
    for seed in seeds:
        run(everyone, seed)
    for name, whole in everyone.experts.named_parameters():
        mine = block.experts.get_parameter(name)
        assert mine.untyped_storage().nbytes() == whole.nbytes // ranks
        assert torch.equal(mine, whole.chunk(ranks)[rank])
        torch.testing.assert_close(mine.grad, whole.grad.chunk(ranks)[rank])


@pytest.mark.parametrize("same_tokens", [True, False])
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_sharded_block_equals_the_original_and_sums_expert_gradients_over_ranks(ranks, same_tokens):
    on_ranks(compare_with_the_original, ranks, same_tokens)


def rows_exchanged(alone):
    group = dist.new_subgroups(1)[0] if alone else None
    block = sennit.moe.shard_experts(mixtral_block(), group)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        block.experts(torch.randn(7, 8), torch.tensor([[2, 3]] * 7), torch.rand(7, 2))
    return [len(call.args[1]) for call in exchange.call_args_list]


def test_a_token_goes_once_to_a_rank_that_holds_both_its_experts():
    assert on_ranks(rows_exchanged, 2, False) == [[7, 0], [7, 14]]
    assert on_ranks(rows_exchanged, 2, True) == [[], []]


def test_a_copy_of_a_sharded_block_uses_its_own_weights():
    block = sennit.moe.shard_experts(mixtral_block())
    twin = copy.deepcopy(block)
    run(twin, 0)
    assert block.experts.down_proj.grad is None and twin.experts.down_proj.grad.any()


def test_a_block_without_experts_or_sharded_twice_is_refused():
    with pytest.raises(sennit.ModelError, match="no stacked experts"):
        sennit.moe.shard_experts(torch.nn.Linear(2, 2))
    with pytest.raises(sennit.ModelError, match="sharded already"):
        sennit.moe.shard_experts(sennit.moe.shard_experts(mixtral_block()))
