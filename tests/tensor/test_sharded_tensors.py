"""`sennit.tensor`: sharded tensors in ordinary torch calls, and sub-meshes on ranks and in a traced graph."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

from harness import on_ranks
from sennit import Layout, LayoutError
from sennit.tensor import SubMeshes, device_mesh, offline_mesh, shard, sharded_dims, trace

SHAPE = (64, 36, 24)
LINE, GRID = Layout(2, order=["dp"]), Layout(8, tp=2, order=["dp", "tp"])
# The layout, the cuts, the axis to split on, the sub-meshes, and the placements of the whole and of a part.
CASES = {
    "2": (LINE, {"dp": 0}, 0, [[0], [1]], (Shard(0),), (Replicate(),)),
    "4x2": (
        GRID,
        {"dp": 0, "tp": 2},
        -2,
        [[[0, 1]], [[2, 3]], [[4, 5]], [[6, 7]]],
        (Shard(0), Shard(2)),
        (Replicate(), Shard(2)),
    ),
}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def ordinary_calls(ranks):
    mesh = device_mesh(Layout(ranks, tp=ranks))
    plain = random(5, 6)
    for cuts in ({}, {"tp": 0}, {"tp": 1}):
        x = shard(plain + dist.get_rank(), mesh, **cuts)
        for call in (torch.abs, torch.sigmoid, lambda tensor: tensor.to("cpu", copy=True)):
            assert sharded_dims(call(x)) == cuts
            assert_close(call(x).full_tensor(), call(plain))
        moved = x.to("meta")
        assert moved.is_meta and sharded_dims(moved) == cuts
        assert shard(x, mesh, tp=-1).to_local().equal(plain.chunk(ranks, 1)[dist.get_rank()])

        weight, bias = (random(6, seed=seed).requires_grad_() for seed in (1, 2))
        wrapped = [shard(tensor, mesh) for tensor in (weight, bias)]
        expected, output = F.layer_norm(plain, [6], weight, bias), F.layer_norm(x, [6], *wrapped).full_tensor()
        assert_close(output, expected)
        (expected.square().sum() + output.square().sum()).backward()
        assert_close([tensor.grad.full_tensor() for tensor in wrapped], [weight.grad, bias.grad])


@pytest.mark.parametrize("ranks", [1, 2])
def test_ordinary_calls_keep_the_sharding_and_give_the_plain_values(ranks):
    on_ranks(ordinary_calls, ranks, ranks)


def test_one_process_needs_no_launcher():
    try:
        assert shard(torch.ones(3), device_mesh(Layout(1)), dp=0).sum().full_tensor() == 3
    finally:
        dist.destroy_process_group()


def scale_each(sub_meshes, x):
    return sub_meshes.join([part.sin() * number for number, part in enumerate(sub_meshes.split(x), start=1)])


def use_the_first(sub_meshes, x):
    first, *others = sub_meshes.split(x)
    return sub_meshes.join([first.square(), *(part.detach() for part in others)])


def assert_equals_plain_torch(mesh, cuts, axis, shape):
    sub_meshes, count = SubMeshes(mesh, axis), mesh.size(axis)
    number = (torch.arange(shape[0]) // -(-shape[0] // count) + 1).view(-1, 1, 1)
    references = {
        scale_each: lambda x: x.sin() * number,
        use_the_first: lambda x: torch.where(number == 1, x.square(), x.detach()),
    }
    for function, reference in references.items():
        plain, direction = random(*shape).requires_grad_(), random(*shape, seed=1)
        x = shard(plain, mesh, **cuts)
        output, expected = function(sub_meshes, x).full_tensor(), reference(plain)
        assert_close(output, expected)
        torch.autograd.backward([output, expected], [direction, direction])
        assert_close(x.grad.full_tensor(), plain.grad)


def split_and_join(case):
    layout, cuts, axis, meshes, whole, apart = CASES[case]
    mesh, plain = device_mesh(layout), random(*SHAPE)
    sub_meshes = SubMeshes(mesh, axis)
    parts = sub_meshes.split(shard(plain, mesh, **cuts))
    assert [part.device_mesh.mesh.tolist() for part in parts] == meshes
    assert {part.placements for part in parts} == {apart}
    own = mesh.get_local_rank("dp")
    assert [part.to_local().numel() > 0 for part in parts] == [index == own for index in range(len(meshes))]
    assert parts[own].full_tensor().equal(plain.chunk(len(meshes))[own])
    joined = sub_meshes.join(parts)
    assert (joined.device_mesh, joined.placements) == (mesh, whole)
    assert joined.full_tensor().equal(plain)

    assert_equals_plain_torch(mesh, cuts, axis, SHAPE)
    # Runs that are uneven or empty, and tensors that are cut some other way.
    assert_equals_plain_torch(mesh, cuts, axis, (5, 2, 3))
    assert_equals_plain_torch(mesh, {"dp": 1}, axis, (5, 2, 3))
    for each_axis in range(mesh.ndim):
        assert_equals_plain_torch(mesh, dict.fromkeys(layout.order, 0), each_axis, (11, 2, 3))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep(2)
def test_a_tensor_splits_over_sub_meshes_and_joins_again(case):
    on_ranks(split_and_join, CASES[case][0].ranks, case)


@pytest.mark.parametrize("case", CASES)
def test_a_trace_with_no_ranks_carries_meshes_and_placements(case):
    layout, cuts, axis, meshes, whole, apart = CASES[case]
    with offline_mesh(layout) as mesh:
        sub_meshes = SubMeshes(mesh, axis)
        x, y = (shard(torch.empty(SHAPE, requires_grad=True), mesh, **cuts) for _ in range(2))
        graph = trace(lambda x, y: y - sub_meshes.join(sub_meshes.split(x)), x, y)
    assert not dist.is_initialized()
    nodes = [node for node in graph.graph.nodes if str(node.target).startswith("sennit.")]
    split = ("sennit.split.default", meshes, [apart] * len(meshes))
    join = ("sennit.join.default", [mesh.mesh.tolist()], [whole])
    assert [(str(node.target), node.meta["meshes"], node.meta["placements"]) for node in nodes] == [split, join] * 2
    x, y = random(*SHAPE), random(*SHAPE, seed=1)
    assert_close(graph(x, y), (y - x, -torch.ones(SHAPE), torch.ones(SHAPE)))


def test_a_trace_follows_work_on_each_sub_mesh():
    with offline_mesh(GRID) as mesh:
        sub_meshes = SubMeshes(mesh, "dp")
        x = shard(torch.empty(SHAPE, requires_grad=True), mesh, dp=0, tp=2)
        graph = trace(lambda x: use_the_first(sub_meshes, scale_each(sub_meshes, x)).sum(), x)
    sines = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    assert [node.meta["meshes"] for node in sines] == [[ranks] for ranks in CASES["4x2"][3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mesh, x: SubMeshes(mesh, -3), "no axis -3. Use 'dp', 'tp', 0 or 1"),
        (lambda mesh, x: SubMeshes(mesh, 2), "no axis 2"),
        (lambda mesh, x: SubMeshes(None, 0), "Pass a DeviceMesh"),
        (lambda mesh, x: SubMeshes(mesh, 0, dim=2).split(x), "no dimension 2"),
        (lambda mesh, x: SubMeshes(mesh, 0).join([x]), "1 parts for 4 sub-meshes"),
        (lambda mesh, x: SubMeshes(mesh, 1).join([x, x]), r"must be on \[\[0\], \[2\]"),
        (lambda mesh, x: SubMeshes(mesh, 1).join([torch.ones(1), torch.ones(3)]), r"shapes \[\[2\], \[2\]\]"),
        (lambda mesh, x: shard(x, GRID, dp=0), r"device_mesh\(layout\)"),
        (lambda mesh, x: shard(x, mesh, pp=0), "no axis 'pp'"),
        (lambda mesh, x: shard(x, mesh, dp=-3), "no dimension -3"),
        (lambda mesh, x: sharded_dims(torch.ones(1)), "not on a mesh"),
        (lambda mesh, x: trace(torch.sin, torch.ones(1)), "through shard"),
        (lambda mesh, x: device_mesh(LINE), "2 ranks, but the job has 8"),
        (lambda mesh, x: offline_mesh(LINE).__enter__(), "no process group"),
    ],
)
def test_a_mistake_is_a_value_error_that_says_what_to_do(call, message):
    with offline_mesh(GRID) as mesh, pytest.raises(ValueError, match=message) as caught:
        call(mesh, shard(torch.ones(8, 2), mesh, dp=0))
    assert isinstance(caught.value, LayoutError)
