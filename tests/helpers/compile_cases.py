"""Trains with compile=True on real ranks, and compares with one process."""

from unittest import mock

import torch

import reference
from families import awkward_batches
from harness import on_ranks
from parity import train_engine, train_reference


def train_compiled(make_model, batches, options, backend):
    """The steps, and the name of every operator in the graphs."""
    traced, real = set(), torch.compile

    def noting(graph, inputs):
        traced.update(str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    with mock.patch.object(torch, "compile", lambda function: real(function, backend=noting)):
        return train_engine(make_model, batches, options | {"compile": True}), " ".join(traced)


def assert_compiled_parity(make_model, ranks, batches=None, backend="aot_eager", **options):
    batches = batches or awkward_batches()
    expected = train_reference(make_model, batches, options)
    for steps, traced in on_ranks(train_compiled, ranks, make_model, batches, options, backend, timeout=900):
        reference.assert_equal_steps(steps, expected)
        assert "linear" in traced and "rsqrt" in traced
        assert not any(word in traced for word in ("topk", "searchsorted", "c10d", "autograd_function", "from_local"))
