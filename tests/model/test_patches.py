"""Patches to a module's `forward`."""

import copy
from functools import partial

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import reference
import sennit
from sennit.model.patches import Patch, is_patched, remove_patch, replace_forward, wrap_forward

LAYERS = [patch for patch in Patch if patch != Patch.ORIGINAL]


class Named(nn.Module):
    name = "original"

    def forward(self):
        return [self.name]


def add_note(module, patch):
    wrap_forward(module, patch, lambda inner: lambda: [*inner(), patch])


@given(st.permutations(LAYERS))
def test_patches_compose_in_one_order_however_they_are_applied(order):
    module = Named()
    for patch in order:
        add_note(module, patch)
    assert module() == ["original", *LAYERS]


def test_a_replacement_hides_only_the_layers_inside_it_until_it_is_removed():
    module = Named()
    add_note(module, Patch.CALLER)
    replace_forward(module, Patch.SHARDING, lambda: ["shard"])
    add_note(module, Patch.KERNEL)
    assert module() == ["shard", Patch.CALLER]
    remove_patch(module, Patch.SHARDING)
    assert module() == ["original", Patch.KERNEL, Patch.CALLER]
    assert [patch for patch in LAYERS if is_patched(module, patch)] == [Patch.KERNEL, Patch.CALLER]
    for patch in LAYERS:
        remove_patch(module, patch)
    assert module() == ["original"]


def test_a_forward_that_the_user_has_set_is_the_original():
    module = Named()
    module.forward = lambda: ["the user's"]
    add_note(module, Patch.KERNEL)
    assert module() == ["the user's", Patch.KERNEL]
    remove_patch(module, Patch.KERNEL)
    assert module() == ["the user's"]


def test_a_deep_copy_runs_on_itself_and_has_its_own_patches():
    module = Named()
    replace_forward(module, Patch.KERNEL, partial(lambda owner: [owner.name, "kernel"], module))
    twin = copy.deepcopy(module)
    twin.name = "twin"
    assert twin() == ["twin", "kernel"]
    remove_patch(twin, Patch.KERNEL)
    assert twin() == ["twin"]
    assert module() == ["original", "kernel"]


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_compile_changes_dynamos_settings_only_while_a_part_runs(monkeypatch):
    config, while_compiling = torch._dynamo.config, []

    def backend(graph, inputs):
        while_compiling.append(config.recompile_limit)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model, before = Blocks(), config.get_config_copy()
    engine = sennit.parallelize(model, reference.sgd(model), compile=True, loss_fn=lambda output, _: output.sum())
    assert config.get_config_copy() == before
    engine.step({"x": torch.ones(2, 4)})
    assert while_compiling and before["recompile_limit"] not in while_compiling
    assert config.get_config_copy() == before
