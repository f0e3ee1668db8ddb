"""Engines to save, and their whole state to compare."""

import torch

import sennit
from sennit.files.gather import gather_everywhere


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def start(make_model, make_optimizer=adam, scrambled=False, **options):
    model = make_model()
    for tensor in model.state_dict().values() if scrambled else ():
        tensor.mul_(0.5)
    torch.manual_seed(scrambled)
    return sennit.parallelize(model, make_optimizer(model), **options)


def whole_state(engine):
    step = engine._step
    held, states = [weight for weight in step.blueprint.weights if weight.held], step.updater.optimizer.state
    found = gather_everywhere(step.blueprint.weights, {weight: weight.values for weight in held}, step.world)
    for key in ("exp_avg", "exp_avg_sq"):
        moments = {weight: states.get(weight.master, {}).get(key, weight.master * 0) for weight in held}
        found |= {
            f"{name} {key}": it for name, it in gather_everywhere(step.blueprint.weights, moments, step.world).items()
        }
    return found
