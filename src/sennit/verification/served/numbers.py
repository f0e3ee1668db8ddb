"""Judges a server's log-probabilities and routes: the export's, the export's but for rounding, or another model's.

A server in fp32 agrees with the export so closely that nothing needs explaining. For any other, the export is run
again with the server's number of bits, and its own error is the yardstick. Rounding flips some close choices between
experts, and each flip makes one large difference, so the yardstick is for the mean and not for the largest.

A light fine-tune can move a model less than rounding does, so passing that test does not rule out the base model. So
each likely mistake is also run as a *rival* model. Rounding favours neither the export nor a rival, so if the server
is closer to the rival at token after token, it is running the rival.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sennit.errors import ModelError, ServerError
from sennit.verification.served.servers import Continuation, Server
from sennit.verification.served.streamed import Prediction, StreamedModel
from sennit.verification.served.verdict import Cause, Finding, ServedVerdict

EQUAL = 1e-4
"""Log-probabilities that differ by no more than this are equal in fp32."""
MULTIPLE = 3
"""How many times the export's own rounding error a server's may be."""
SIGNIFICANT = 3
"""By how many standard errors one model must be closer to the server than another."""
TIES = 0.01
"""The share of routes that may differ beyond the yardstick's, since even fp32 breaks a near tie now and then."""


def compare_numbers(
    verdict: ServedVerdict,
    server: Server,
    continuations: Sequence[Continuation],
    export: StreamedModel,
    base: StreamedModel | None,
    bits: int,
) -> None:
    served = [torch.tensor([*step.values()]) for each in continuations for step in each.likeliest]
    exact = export.predict(continuations)
    if not all(log_probs.isfinite().all() for log_probs in exact.log_probs):
        raise ModelError("The export's own log-probabilities are not finite. Export an earlier checkpoint.")
    errors = _distances(served, exact.log_probs)
    verdict.places = len(errors)
    verdict.mean_difference = errors.mean().item()
    verdict.largest_difference = (torch.cat(served) - torch.cat(exact.log_probs)).abs().max().item()
    routes_bound = TIES
    if verdict.largest_difference > EQUAL:
        verdict.bits = bits
        verdict.mean_bound = EQUAL
        if bits < 32:
            rounded = export.predict(continuations, bits)
            verdict.mean_bound = max(EQUAL, MULTIPLE * _distances(rounded.log_probs, exact.log_probs).mean().item())
            routes_bound += MULTIPLE * _share_of_other_routes(rounded.routes, exact.routes)
        rivals = {cause: _distances(served, it.log_probs) for cause, it in _rivals(continuations, export, base)}
        _name_the_cause(verdict, server, errors, rivals, verdict.mean_bound)

    if exact.routes and (routes := _served_routes(continuations, exact)):
        verdict.other_routes = _share_of_other_routes(routes, exact.routes)
        if verdict.other_routes > routes_bound and not verdict.findings:
            explanation = (
                f"The server reports other experts than the export chooses, and rounding explains only "
                f"{routes_bound:.1%}. Check how it numbers its experts before you replay its routes."
            )
            verdict.findings.append(Finding("routes", explanation))


def _distances(one: Sequence[Tensor], other: Sequence[Tensor]) -> Tensor:
    """At each new token, the mean difference over the likeliest tokens."""
    return torch.stack([(a - b).abs().mean() for a, b in zip(one, other, strict=True)])


def _rivals(
    continuations: Sequence[Continuation], export: StreamedModel, base: StreamedModel | None
) -> Iterator[tuple[Cause, Prediction]]:
    if base is None:
        return
    # A server that knows a token that the base model lacks is not running the base model.
    if max(map(largest_token, continuations)) < base.vocabulary:
        yield "base model", base.predict(continuations)
    if base.expert_shapes() and base.expert_shapes() == export.expert_shapes():
        yield "experts left out", export.predict(continuations, experts_from=base)


def largest_token(continuation: Continuation) -> int:
    return max(*continuation.prompt, *continuation.tokens, *map(max, continuation.likeliest))


def _is_closer(errors: Tensor, than: Tensor) -> bool:
    """A paired t-test, over the new tokens."""
    lead = than - errors
    return bool(lead.mean() > SIGNIFICANT * lead.std() / math.sqrt(len(lead)))


def _is_ruled_out(cause: Cause, theirs: Tensor, errors: Tensor) -> bool:
    """Where no expert was trained, leaving the experts out is no mistake."""
    return _is_closer(errors, theirs) or (cause == "experts left out" and torch.equal(theirs, errors))


def _name_the_cause(
    verdict: ServedVerdict, server: Server, errors: Tensor, rivals: dict[Cause, Tensor], bound: float
) -> None:
    explanations = {
        "base model": f"The server runs the base model alone, without what was trained. {server.adapter_advice}",
        "experts left out": (
            "The server has left out the experts' adapters: its experts are the base model's, and the rest is the "
            "export's. Serve the adapter's per-expert form, which a new export has, or serve the merged model."
        ),
    }
    fitting = [cause for cause, theirs in rivals.items() if theirs.mean() <= bound and _is_closer(theirs, errors)]
    if fitting:
        # If only the experts were trained, the two rivals are one model. An adapter that is listed has been loaded.
        cause = min(fitting, key=lambda each: (rivals[each].mean().item(), (each == "base model") == server.is_adapter))
        evidence = f"That model differs from the server by only {rivals[cause].mean():.1e} on average."
        verdict.findings.append(Finding(cause, f"{explanations[cause]} {evidence}"))
    elif errors.mean() > bound:
        explanation = f"The server differs by more than rounding to {verdict.bits} bits explains."
        if verdict.bits > 4:
            explanation += " If it rounds or quantizes to fewer bits, say so with --served-bits."
        if not rivals:
            explanation += " With --base, the check can tell whether it runs the model that this one was trained from."
        explanation += " Otherwise it has other weights, or another config, such as for RoPE."
        verdict.findings.append(Finding("other weights", explanation))
    elif hidden := [cause for cause, theirs in rivals.items() if not _is_ruled_out(cause, theirs, errors)]:
        rival = "its base model" if "base model" in hidden else "the same with the base model's experts"
        verdict.checked.append(
            f"On these prompts, rounding hides any difference between the export and {rival}. To tell them apart, "
            "give --prompt more text like the training data."
        )
    elif not rivals:
        verdict.checked.append("The base model was not compared, and rounding could hide it. Name it with --base.")


def _served_routes(continuations: Sequence[Continuation], exact: Prediction) -> dict[int, Tensor]:
    """In the form of a prediction's. It is empty if the server gives none."""
    given = [each.routes for each in continuations if each.routes is not None]
    if len(given) < len(continuations):
        return {}
    k = next(iter(exact.routes.values())).shape[1]
    widths = {routes.shape[1] for routes in given}
    if len(widths) > 1 or min(widths) % k or min(widths) // k <= max(exact.routes):
        raise ServerError(
            f"The server gives {min(widths)} experts for a token, which is not {k} in each of the export's layers. "
            "Check that it serves this model."
        )
    layered = torch.from_numpy(np.concatenate(given)).unflatten(1, (-1, k))  # [tokens, layers, k]
    return {layer: layered[:, layer] for layer in exact.routes}


def _share_of_other_routes(routes: dict[int, Tensor], expected: dict[int, Tensor]) -> float:
    """Of all tokens in all MoE layers. The order of a token's experts does not matter."""
    differs = [(routes[layer].sort().values != own.sort().values).any(-1) for layer, own in expected.items()]
    return torch.cat(differs).float().mean().item() if differs else 0.0
