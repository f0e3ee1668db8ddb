"""Samples from a laid-out model. transformers' own `generate` runs, with its cache, on all ranks in lockstep."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from sennit.batching.batch import to_device
from sennit.batching.prefixes import LEAST_TOKENS
from sennit.engine.step import Step
from sennit.errors import DataError, LayoutError, ModelError, OptionError
from sennit.model import traits
from sennit.model.documents.prefill import prefill
from sennit.options import require_count, require_number
from sennit.routing.recorder import Routing

MOST_ROWS = 64
"""Prompts that a rank continues at once."""


class Samples(NamedTuple):
    """The same on every rank, in host memory."""

    tokens: list[list[int]]
    """What follows each prompt, with the token that stopped it."""
    batch: dict[str, Tensor]
    """Prompts and samples, ready for `step`: `input_ids`, `attention_mask`, `labels` on the samples, and
    `routed_experts` if there are any."""
    log_probs: Tensor
    """As `Engine.log_probs` would give for `batch`: the model's own, before the temperature."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    stop_ids: Collection[int]
    seed: int

    def __post_init__(self) -> None:
        require_count("max_new_tokens", self.max_new_tokens)
        require_count("top_k", 1 if self.top_k is None else self.top_k)
        require_count("seed", self.seed, least=0)
        require_number("temperature", self.temperature, allow_zero=True)
        if not 0 < self.top_p <= 1:
            raise OptionError(f"top_p={self.top_p!r} must be a share of the probability, above 0 and at most 1.")

    def draw(self, logits: Tensor, chances: Tensor) -> Tensor:
        """[rows, 1]. A row's token follows from its own random number, and so not from the layout."""
        if not self.temperature:
            return logits.argmax(dim=1, keepdim=True)
        shares = (logits / self.temperature).softmax(dim=1)
        if self.top_k or self.top_p < 1:
            best = shares.topk(min(self.top_k or shares.shape[1], shares.shape[1])).values
            count = (best.cumsum(1) - best < self.top_p * best.sum(1, keepdim=True)).sum(1, keepdim=True)
            shares = shares * (shares >= best.gather(1, count - 1))
        totals = shares.double().cumsum(dim=1)
        return torch.searchsorted(totals, chances[:, None] * totals[:, -1:], right=True)


class _Row(NamedTuple):
    tokens: list[int]
    log_probs: Tensor
    routes: Tensor | None  # [prompt and sample, MoE layers, k]


def require_generation(model: Any, pp: int) -> None:
    if pp > 1:
        raise LayoutError(f"Generating needs every layer for each token, and pp={pp} parts them. Use pp=1.")
    if not traits.predicts_next_token(model):
        raise ModelError(f"{type(model).__name__} is no causal language model of transformers, so it cannot generate.")


def generate(step: Step, given: Sequence[Sequence[int]], sampling: Sampling) -> Samples:
    prompts = _checked(step, given)
    replicas = step.parallel.groups.along("dp_cp")
    chances = torch.rand(len(prompts), sampling.max_new_tokens, generator=torch.Generator().manual_seed(sampling.seed))
    passes = _group_prompts(step, prompts, replicas.size)
    shares = _shares_prompts(step, prompts)
    mine: dict[int, _Row] = {}
    for first in range(0, len(passes), replicas.size):
        # A rank with no pass left repeats a row, to join the others' collectives.
        is_real = first + replicas.index < len(passes)
        rows = passes[first + replicas.index] if is_real else passes[first][:1]
        results = _continue(step, [prompts[row] for row in rows], chances[rows], sampling, shares)
        if is_real and step.parallel.groups.along("tp").index == 0:
            mine |= dict(zip(rows, results, strict=True))
    return _as_samples(prompts, [row for _, row in sorted(step.world.gather_dicts(mine).items())])


def _shares_prompts(step: Step, prompts: list[Tensor]) -> bool:
    """The same on all ranks, since the prefill is one more forward for each."""
    distinct = {tuple(prompt.tolist()) for prompt in prompts}
    saved = sum(map(len, prompts)) - sum(map(len, distinct))
    pays = saved >= LEAST_TOKENS and min(map(len, prompts)) > 1
    return pays and step.prefixes.is_on and bool(step.prefixes.trials.prefilling)


def _group_prompts(step: Step, prompts: list[Tensor], ranks: int) -> list[list[int]]:
    """The rows of each pass. Those of about the same length go together."""
    by_length = sorted(range(len(prompts)), key=lambda row: (len(prompts[row]), prompts[row].tolist()))
    runs = [by_length]
    packing = step.blueprint.documents.packing
    if not packing or packing.evidence:
        # Padding can reach a mixer's state, so only prompts of one length share a pass.
        runs = [list(run) for _, run in itertools.groupby(by_length, lambda row: len(prompts[row]))]
    size = min(-(-len(prompts) // ranks), MOST_ROWS)
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]


def _checked(step: Step, given: Any) -> list[Tensor]:
    with step.world.together():
        try:
            prompts = [torch.as_tensor(prompt).cpu() for prompt in given]
        except (TypeError, ValueError, RuntimeError):
            prompts = []
        if not prompts or any(prompt.ndim != 1 or prompt.is_floating_point() for prompt in prompts):
            raise DataError("prompts must be lists of token ids, none empty and none padded. Tokenize each text first.")
    rows = {"input_ids": pad_sequence(prompts, batch_first=True).repeat(step.options.rows_together, 1)}
    step.checker.check(rows, local=False)
    return prompts


def _continue(step: Step, prompts: list[Tensor], chances: Tensor, sampling: Sampling, shares: bool) -> list[_Row]:
    model: Any = step.model
    ids, mask = (pad_sequence(each, True, 0, "left") for each in (prompts, list(map(torch.ones_like, prompts))))
    chances = chances.to(step.device)
    stops = torch.tensor([*sampling.stop_ids, -1])
    width = ids.shape[1]
    log_probs: list[Tensor] = []

    def choose(_ids: Tensor, logits: Tensor) -> Tensor:
        tokens = sampling.draw(logits, chances[:, len(log_probs)])
        log_probs.append(logits.log_softmax(dim=1).gather(1, tokens))
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, 0)

    def have_all_stopped(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
        running = (~torch.isin(so_far[:, width:].cpu(), stops).any(dim=1)).sum()
        return torch.full_like(so_far[:, 0], not step.world.control.all_reduce(running), dtype=torch.bool)

    keywords = {key: False for key in traits.training_keywords(model) if key != "use_cache"}
    inputs = to_device({"input_ids": ids.long(), "attention_mask": mask.long()}, step.device)
    # The model's own settings would add a penalty, or let one rank stop before the others.
    own = model.generation_config
    model.generation_config = GenerationConfig(use_cache=True, pad_token_id=0)
    hooks = {"logits_processor": [choose], "stopping_criteria": [have_all_stopped], "synced_gpus": False}
    routing = Routing(is_token=None)

    def run() -> Tensor:
        if shares:
            cache, which, distinct = prefill(model, ids.long(), mask.long(), step.device, **keywords)
            inputs["past_key_values"] = cache
            for number, (layer, marked, experts) in enumerate(routing.raw_choices):
                routing.raw_choices[number] = layer, marked, experts.unflatten(0, (distinct, -1))[which].flatten(0, 1)
        return model.generate(**inputs, **keywords, **hooks, max_new_tokens=chances.shape[1])

    try:
        with step.without_gradients(), step.recorder.recording(routing):
            output = step.parallel.root(run)
    finally:
        model.generation_config = own
    routes = _routes(routing, len(ids), output.shape[1])
    scores = torch.cat(log_probs, dim=1).cpu()
    rows = []
    for row, tokens in enumerate(output[:, width:].tolist()):
        count = next((at + 1 for at, token in enumerate(tokens) if token in sampling.stop_ids), len(tokens))
        its_routes = None if routes is None else routes[row, width - len(prompts[row]) : width + count].clone()
        if its_routes is not None:
            its_routes[-1] = -1  # The last token predicts nothing.
        rows.append(_Row(tokens[:count], scores[row, :count].clone(), its_routes))
    return rows


def _routes(routing: Routing, rows: int, length: int) -> Tensor | None:
    """[rows, length, MoE layers, k]. None unless each layer has routed each token once, to equally many experts."""
    by_layer: dict[int, list[Tensor]] = {}
    for choices in routing.choices():
        by_layer.setdefault(choices.layer, []).append(choices.experts.unflatten(0, (rows, -1)))
    layers = [torch.cat([*passes, passes[-1][:, :1]], dim=1) for _, passes in sorted(by_layer.items())]
    is_regular = len({layer.shape for layer in layers}) == 1 and layers[0].shape[1] == length
    return torch.stack(layers, dim=2).int().cpu() if is_regular else None


def _as_samples(prompts: list[Tensor], rows: list[_Row]) -> Samples:
    def after_prompts(parts: list[Tensor], fill: int) -> Tensor:
        whole = [
            torch.cat([part.new_full(prompt.shape, fill), part]) for prompt, part in zip(prompts, parts, strict=True)
        ]
        return pad_sequence(whole, True, fill)

    tokens = [torch.tensor(row.tokens) for row in rows]
    ids = [torch.cat(pair) for pair in zip(prompts, tokens, strict=True)]
    batch = {
        "input_ids": pad_sequence(ids, True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), True),
    }
    batch["labels"] = after_prompts(tokens, -100)
    if len(routes := [row.routes for row in rows if row.routes is not None]) == len(rows):
        batch["routed_experts"] = pad_sequence(routes, True, -1)
    return Samples([row.tokens for row in rows], batch, after_prompts([row.log_probs for row in rows], 0))
