"""Trains one model with the engine and in one process, and compares the two."""

import reference
import sennit
from families import awkward_batches
from harness import on_ranks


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


def train_reference(make_model, batches, options):
    model = make_model()
    objective = {"micro_batch": options.get("micro_batch"), "balanced": options.get("balance") != "none"}
    return reference.train(model, reference.sgd(model), batches, options.get("clip"), **objective)


def assert_parity(make_model, ranks, batches=None, **options):
    """Returns the engine's steps. `make_model` must be picklable, such as a partial of `tiny_model`."""
    batches = batches or awkward_batches()
    results = on_ranks(train_engine, ranks, make_model, batches, options)
    reference.assert_equal_steps(results[0], train_reference(make_model, batches, options))
    for steps in results[1:]:
        reference.assert_equal_steps(steps, results[0], tolerance=0)
    return results[0]
