"""Trains the unmodified model in one process, on the objective that docs/reference.md states.

It imports nothing from Sennit: a fault in shared code would be on both sides of the comparison, and pass it.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

aten = torch.ops.aten
Batch = Mapping[str, Any]
SELECTION_BIASES = ("selection_bias", "e_score_correction_bias", "expert_bias")


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    """AdamW would magnify gradients that are rounding noise around zero."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


@dataclass
class Seen:
    """What the MoE layers did in one pass, in order."""

    choices: list[tuple[str, Tensor]] = field(default_factory=list)
    """Each layer's path, and its experts for each token."""
    scores: list[tuple[Tensor, Callable[[Tensor], Tensor]]] = field(default_factory=list)
    """Each router's logits, and what makes scores of them."""

    @classmethod
    def joined(cls, passes: list["Seen"]) -> "Seen":
        """As if they had been one."""
        choices, scores = (
            zip(*(getattr(each, name) for each in passes), strict=True) for name in ("choices", "scores")
        )
        return cls(
            [(layer[0][0], torch.cat([each.flatten(0, -2) for _, each in layer])) for layer in choices],
            [(torch.cat([each.flatten(0, -2) for each, _ in layer]), layer[0][1]) for layer in scores],
        )


class Alone:
    def __init__(
        self,
        model: nn.Module,
        options: Any,
        hooks: Mapping[str, Any],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`dtype` is the type of a pass. The weights and the sums of gradients are fp32."""
        self.model = model.to(device)
        self._options = options
        self._device = device
        self._dtype = dtype
        self._optimizer = sgd(model)
        self._loss_fn = hooks.get("loss_fn")
        self._count_fn = hooks.get("count_fn")
        self._config: Any = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
        self._own_routers: list[Any] = [each for each in model.modules() if hasattr(each, "selection_bias")]
        own = [module.experts for module in model.modules() if getattr(module, "router", None) in self._own_routers]
        self._layers = {path: each for path, each in model.named_modules() if each in own or hasattr(each, "has_gate")}
        self._load: dict[str, Tensor] = {}
        self._token_loss_fn = hooks.get("token_loss_fn")
        self._shifts: bool | None = True if self._token_loss_fn else None

    def summed_loss(self, batch: Batch) -> Tensor:
        batch = self._on_device(batch)
        if self._token_loss_fn:
            output = self._call({key: value for key, value in batch.items() if key != "labels"})
            logits = getattr(output, "logits", output)[:, :-1].float().mT
            log_probs = -nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
            return _mean_loss(self._token_loss_fn(nn.functional.pad(log_probs, (1, 0)), batch))
        if self._loss_fn:
            return self._loss_fn(self._call(batch), batch).float().reshape(())
        # A mean over no labels is NaN, so such rows get some, at weight zero.
        count = self._count(batch)
        some = {key: torch.zeros_like(batch[key]) for key in ("labels", "shift_labels") if key in batch and not count}
        return _mean_loss(self._call({**batch, **some})) * count

    def backward(self, batch: Batch, rows_in_pass: int | None, loss_scale: float = 1.0) -> dict[str, float]:
        """`rows_in_pass` counts only where neither the options nor the stated objective fix the micro-batch."""
        self._optimizer.zero_grad()
        self._load.clear()
        options = self._options
        batch = self._on_device(batch)
        weights = self._term_weights(batch)
        has_capacity = any(router.options.capacity_factor is not None for router in self._own_routers)
        is_global = options.balance == "global"
        couples_rows = has_capacity or ("aux_loss" in weights and not is_global)
        size = options.micro_batch or (options.rows_together if couples_rows else rows_in_pass)
        count = self._count(batch) or 1
        numbers = dict.fromkeys(["loss", *weights], 0.0)
        # A global term's gradient needs every pass, so their backward waits for the last.
        waiting = torch.zeros((), device=self._device)
        passes = []
        pieces = list(_cut(batch, size))
        for micro in pieces:
            with self._watching(logits=options.balance in ("layer", "global") or options.z_weight > 0) as seen:
                parts = {"loss": self.summed_loss(micro) / count}
            terms = self._layer_terms(seen, _real_tokens(micro))
            if "aux_loss" in weights and options.balance == "model":
                terms["aux_loss"] = self._family_term(micro)
            parts |= {name: terms[name].float() * _size(micro) / _size(batch) for name in weights}
            if is_global:
                passes.append(seen)
                del parts["aux_loss"]
                if micro is pieces[-1]:
                    parts["aux_loss"] = self._layer_terms(Seen.joined(passes), _real_tokens(batch))["aux_loss"]
            total = waiting + torch.stack([part * weights.get(name, 1.0) for name, part in parts.items()]).sum()
            if is_global and micro is not pieces[-1]:
                waiting = total
            elif total.requires_grad:
                (total * loss_scale).backward()
            numbers |= {name: numbers[name] + part.item() for name, part in parts.items()}
        gradients = [each.grad.div_(loss_scale) for each in self.model.parameters() if each.grad is not None]
        return numbers | {"grad_norm": sum(float(each.double().norm()) ** 2 for each in gradients) ** 0.5}

    @torch.no_grad()
    def update(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), self._options.clip or torch.inf)
        self._optimizer.step()
        for path, load in self._load.items() if self._options.balance == "bias" else ():
            block = self.model.get_submodule(path.rpartition(".")[0]).state_dict()
            bias = next(each for name, each in block.items() if name.rpartition(".")[2] in SELECTION_BIASES)
            bias -= self._options.bias_rate * (load - load.double().mean()).sign().view_as(bias)

    def gradients(self) -> dict[str, Tensor]:
        trainable = ((name, each) for name, each in self.model.named_parameters() if each.requires_grad)
        return {
            name: each.new_zeros(()).expand_as(each) if each.grad is None else each.grad for name, each in trainable
        }

    def weights(self) -> dict[str, Tensor]:
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers(remove_duplicate=False))
        return {name: tensor.detach() for name, tensor in tensors.items() if tensor.is_floating_point()}

    def _on_device(self, batch: Batch) -> Batch:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self._device), dict(batch))

    def _call(self, batch: Batch, **keywords: Any) -> Any:
        names = inspect.signature(self.model.forward).parameters
        takes_all = any(name.kind is name.VAR_KEYWORD for name in names.values())
        inputs = {key: value for key, value in batch.items() if takes_all or key in names}
        inputs |= {key: False for key in ("use_cache", "output_router_logits") if getattr(self._config, key, False)}
        if self._dtype == torch.float32:
            return self.model(**inputs | keywords)
        rounded = partial(
            tree_map_only, Tensor, lambda each: each.to(self._dtype) if each.is_floating_point() else each
        )
        parameters = rounded(dict(self.model.named_parameters()))
        # Autocast settles the matmuls in which a rounded parameter meets an fp32 buffer.
        with torch.autocast(self._device.type, self._dtype):
            return torch.func.functional_call(self.model, parameters, (), rounded(inputs) | keywords)

    def _count(self, batch: Batch) -> float:
        if self._count_fn:
            return float(self._count_fn(batch))
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return _rows(batch)
        skips_first = "shift_labels" not in batch and labels.ndim == 2 and self._ignores_first_label(batch)
        return int(((labels[:, 1:] if skips_first else labels) != -100).sum())

    @torch.no_grad()
    def _ignores_first_label(self, batch: Batch) -> bool:
        """As a loss for the next token does. Found by changing that label."""
        if self._shifts is None:
            row = dict(next(_cut(batch, 1)))
            losses = []
            if isinstance(mask := row.get("attention_mask"), Tensor) and mask.ndim == 2:
                row["attention_mask"] = torch.ones_like(mask)
            for first in (0, 1):
                row["labels"] = torch.zeros_like(row["labels"])
                row["labels"][0, 0] = first
                with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                    output = self._call(row)
                losses.append(float(self._loss_fn(output, row) if self._loss_fn else _mean_loss(output)))
            self._shifts = losses[0] == losses[1]
        return self._shifts

    def _term_weights(self, batch: Batch) -> dict[str, float]:
        options = self._options
        configured = getattr(self._config, "router_aux_loss_coef", None)
        given = options.balance_weight
        weights = {}
        if options.balance in ("layer", "global"):
            weights["aux_loss"] = (configured or 0.01) if given is None else given
        elif options.balance == "model" and getattr(self._config, "output_router_logits", False):
            with torch.no_grad():
                if isinstance(self._family_term(next(_cut(batch, 1))), Tensor):
                    weights["aux_loss"] = (configured or 0.0) if given is None else given
        return weights | ({"z_loss": options.z_weight} if options.z_weight else {})

    def _family_term(self, micro: Batch) -> Any:
        inputs = {key: value for key, value in micro.items() if key not in ("labels", "shift_labels")}
        return getattr(self._call(inputs, output_router_logits=True), "aux_loss", None)

    def _layer_terms(self, seen: Seen, real: Tensor | None) -> dict[str, Tensor]:
        """The Switch loss and the z-loss, each averaged over the layers. Also adds to each expert's load."""
        switch = []
        z = []
        if not self._layers:  # Llama-4 runs every expert, and only the logits show which ones count.
            seen.choices = [("", each.topk(self._config.num_experts_per_tok).indices) for each, _ in seen.scores]
        for place, (path, choices) in enumerate(seen.choices):
            # A router may have more outputs than there are experts, for choices that pass a token on unchanged.
            layer: Any = range(seen.scores[place][0].shape[-1]) if seen.scores else self._layers[path]
            experts = len(layer) if isinstance(layer, nn.ModuleList | range) else len(layer.down_proj)
            # Sennit's own layer adds `experts` to a dropped choice, and gives `2 * experts` for padding.
            choices = choices.flatten(0, -2)
            is_token = (choices[:, 0] < 2 * experts) & (True if real is None or len(real) != len(choices) else real)
            load = torch.bincount(choices[is_token].flatten() % experts, minlength=experts)
            self._load[path] = self._load.get(path, 0) + load
            if seen.scores:
                logits, score = seen.scores[place]
                logits = logits.flatten(0, -2)[is_token].float()
                tokens = is_token.sum().clamp(min=1)
                mean_probability = (score(logits) / score(logits).sum(dim=1, keepdim=True)).sum(dim=0) / tokens
                switch.append(experts * (load / load.sum().clamp(min=1) * mean_probability).sum())
                z.append(logits.logsumexp(dim=1).square().sum() / tokens)
        return {"aux_loss": torch.stack(switch).mean(), "z_loss": torch.stack(z).mean()} if switch else {}

    @contextmanager
    def _watching(self, logits: bool) -> Iterator[Seen]:
        seen = Seen()
        softmax = partial(torch.softmax, dim=-1)

        def note_choices(path: str, _layer: nn.Module, args: Any, kwargs: Any, _output: Any) -> None:
            seen.choices.append((path, args[1] if len(args) > 1 else kwargs["top_k_index"]))

        def note_own(router: Any, _args: Any, output: Any) -> None:
            seen.scores.append((output[0], torch.sigmoid if router.options.scores == "sigmoid" else softmax))

        def ask_for_logits(_model: nn.Module, args: Any, kwargs: Any) -> Any:
            return args, kwargs | {"output_router_logits": True}

        def note_stock(_model: nn.Module, _args: Any, output: Any) -> None:
            seen.scores.extend((each, softmax) for each in getattr(output, "router_logits", None) or ())
            # A model with a head would add its own term to the loss if it saw them.
            output.router_logits = None

        with ExitStack() as hooks:
            for path, layer in self._layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(note_choices, path), with_kwargs=True))
            for module in self.model.modules() if logits else ():
                if module in self._own_routers:
                    hooks.enter_context(module.register_forward_hook(note_own))
                elif [each for each in module.modules() if isinstance(each, PreTrainedModel)] == [module]:
                    hooks.enter_context(module.register_forward_pre_hook(ask_for_logits, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(note_stock))
            yield seen


def _mean_loss(output: Any) -> Tensor:
    loss = output["loss"] if isinstance(output, Mapping) else getattr(output, "loss", output)
    return (loss[0] if isinstance(loss, tuple | list) else loss).float().reshape(())


def _lengths(batch: Batch) -> dict[str, int]:
    sequences = (key for key, each in batch.items() if isinstance(each, list | tuple | Tensor))
    return {key: len(batch[key]) for key in sequences if getattr(batch[key], "ndim", 1) > 0}


def _rows(batch: Batch) -> int:
    return max(_lengths(batch).values())


def _cut(batch: Batch, size: int | None) -> Iterator[Batch]:
    """What is not as long as the batch, such as one row of positions for all, goes whole into each micro-batch."""
    rows = _rows(batch)
    lengths = _lengths(batch)
    for start in range(0, rows, size := size or rows):
        yield {key: each[start : start + size] if lengths.get(key) == rows else each for key, each in batch.items()}


def _real_tokens(batch: Batch) -> Tensor | None:
    mask = batch.get("real_tokens", batch.get("attention_mask"))
    return mask.flatten() != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _size(batch: Batch) -> int:
    """A term is weighted by this: the unpadded tokens or, as rows without padding are equally long, the rows."""
    return _rows(batch) if (real := _real_tokens(batch)) is None else int(real.sum())


class ReversedSums(TorchDispatchMode):
    """Each matmul adds its terms in the opposite order. Nothing else changes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in (aten.mm, aten.addmm, aten.bmm):
            args = (*args[:-2], args[-2].flip(-1), args[-1].flip(-2))
        return func(*args, **kwargs or {})
