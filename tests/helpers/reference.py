"""The unmodified model in one process, with the documented objective. It shares no code with Sennit."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass
class Step:
    loss: float
    aux_loss: float
    gradients: dict
    grad_norm: float
    weights: dict


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def backward(model, batch, micro_batch=None, balanced=True):
    """Returns the task loss and the balance term."""
    has_term = balanced and getattr(model.config, "output_router_logits", False)
    size = micro_batch or (1 if has_term else len(batch["input_ids"]))
    labels, tokens = (batch["labels"][:, 1:] != -100).sum(), batch["attention_mask"].sum()
    loss = aux_loss = 0.0
    for start in range(0, len(batch["input_ids"]), size):
        rows = {key: value[start : start + size] for key, value in batch.items()}
        output = model(input_ids=rows["input_ids"], attention_mask=rows["attention_mask"], use_cache=False)
        logits, targets = output.logits[:, :-1].flatten(0, 1).float(), rows["labels"][:, 1:].flatten()
        objective = F.cross_entropy(logits, targets, reduction="sum") / labels
        loss += objective.item()
        if has_term:
            term = output.aux_loss * rows["attention_mask"].sum() / tokens
            aux_loss += term.item()
            objective = objective + model.config.router_aux_loss_coef * term
        objective.backward()
    return loss, aux_loss


def train(model, optimizer, batches, clip=None, run=backward, **objective):
    # Named once, because peft's forward changes their order.
    steps, named = [], dict(model.named_parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss, aux_loss = run(model, batch, **objective)
        trainable = {name: weight for name, weight in named.items() if weight.requires_grad}
        gradients = {name: torch.zeros_like(w) if w.grad is None else w.grad.clone() for name, w in trainable.items()}
        norm = torch.nn.utils.clip_grad_norm_(trainable.values(), clip or float("inf")).item()
        optimizer.step()
        weights = {name: weight.detach().clone() for name, weight in named.items()}
        steps.append(Step(loss, aux_loss, gradients, norm, weights))
    return steps


def assert_equal_tensors(got, expected, tolerance=2e-4, floor=1e-3):
    """|a - b| <= 2e-4 * (|b| + 1e-3 * the largest tensor's norm), for each tensor, in the 2-norm."""
    assert list(got) == list(expected)
    largest = max(tensor.norm() for tensor in expected.values())
    for name, tensor in expected.items():
        assert got[name].shape == tensor.shape, name
        error, allowed = (got[name].cpu() - tensor.cpu()).norm(), tolerance * (tensor.norm() + floor * largest)
        assert error <= allowed, f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed"


def assert_equal_steps(got, expected, tolerance=2e-4, floor=1e-3):
    for step, reference in zip(got, expected, strict=True):
        assert_equal_tensors(step.gradients, reference.gradients, tolerance, floor)
        for name in ("loss", "aux_loss", "grad_norm"):
            ours, theirs = getattr(step, name), getattr(reference, name)
            assert abs(ours - theirs) <= tolerance * abs(theirs), f"{name} is {ours}, not {theirs}"
        assert_equal_tensors(step.weights, reference.weights, tolerance, floor)
