"""Trains one model with the engine and in one process, and compares the two."""

import reference
import sennit
from collective_order import replay
from families import awkward_batches
from harness import on_ranks
from stand_in import StandIn


def record(engine, batches, **keywords):
    steps = []
    for batch in batches:
        engine.forward_backward(batch, **keywords)
        gradients = engine.full_gradients()
        report = engine.update()
        steps.append(
            reference.Step(report.loss, report.aux_loss, gradients, report.grad_norm, engine.full_parameters())
        )
    return steps


def train_engine(make_model, batches, options):
    model = make_model()
    return record(sennit.parallelize(model, reference.sgd(model), **options), batches)


def train_on_stand_in(make_model, batches, options):
    model = make_model()
    with StandIn() as gpu:
        engine = sennit.parallelize(model, reference.sgd(model), **options)
        assert engine.device.type == "cuda"
        return record(engine, batches), gpu.collectives.batches


def train_reference(make_model, batches, options):
    model = make_model()
    objective = {"micro_batch": options.get("micro_batch"), "balanced": options.get("balance") != "none"}
    return reference.train(model, reference.sgd(model), batches, options.get("clip"), **objective)


def assert_parity(make_model, ranks, batches=None, stand_in=False, bounds=(), **options):
    """Returns the engine's steps. `make_model` must be picklable, such as a partial of `tiny_model`.

    With `stand_in`, the ranks take the CUDA path, and the order of their collectives must hold under NCCL's rules.
    """
    batches = batches or awkward_batches()
    results = on_ranks(train_on_stand_in if stand_in else train_engine, ranks, make_model, batches, options)
    if stand_in:
        results, collectives = zip(*results, strict=True)
        assert replay(collectives) > 0
    reference.assert_equal_steps(results[0], train_reference(make_model, batches, options), *bounds)
    for steps in results[1:]:
        reference.assert_equal_steps(steps, results[0], tolerance=0)
    return results[0]


SCHEDULES = ["1f1b", "gpipe", "interleaved", "zero-bubble"]


TOLERANCE = {"bf16": 8 * 2**-8, "fp16": 8 * 2**-11}
