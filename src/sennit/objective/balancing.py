"""Works out, from the options and the model, what keeps the experts' load even."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from sennit.core.weights import Weight
from sennit.errors import ModelError
from sennit.model import traits
from sennit.model.rotary import length_dependent_rotaries
from sennit.model.structure import count_experts, find_experts
from sennit.moe.experts import ExpertList
from sennit.moe.layer import MoE
from sennit.objective.balance import BiasBalance, GlobalBalance, LayerBalance, PooledBalance, Term, ZLoss
from sennit.objective.routing import Routing, RoutingWatch, Scores
from sennit.options import Options

DEFAULT_WEIGHT = 0.01
BY_LAYER = {"layer": LayerBalance, "global": GlobalBalance}


class Balancing:
    """Made before any collective. Refuses a mode that the model's routers cannot serve."""

    def __init__(self, model: nn.Module, weights: list[Weight], options: Options) -> None:
        experts = find_experts(model)
        self._layers = {module: count_experts(module) for module in experts.values()}
        self.own_layers = [module for module in model.modules() if isinstance(module, MoE)]
        formula = _balance_formula(model, options)
        weight, is_by_layer = options.balance_weight, options.balance in BY_LAYER
        if weight is None:
            weight = traits.configured_balance_weight(model) or (DEFAULT_WEIGHT if is_by_layer else 0.0)
        self.terms = [Term(formula, weight, "aux_loss")] if formula else []
        self.has_balance_term, self.is_global = bool(self.terms), options.balance == "global"
        if options.z_weight:
            self.terms.append(Term(ZLoss(), options.z_weight, "z_loss"))
        self._routers = [*traits.find_routers(model), *((layer.router, 0) for layer in self.own_layers)]
        if is_by_layer or options.z_weight:
            asked = f"balance={options.balance!r}" if is_by_layer else "z_weight"
            traits.require_router_logits(model, asked)
            if not experts or len(self._routers) != len(experts):
                raise ModelError(
                    f"{asked} needs each MoE layer's router logits, and {type(model).__name__} shows those of "
                    f"{len(self._routers)} routers for {len(experts)} MoE layers. Leave it out."
                )
        biases = [_selection_bias(model, path, weights) for path in experts]
        for bias in filter(None, biases):
            bias.keep_in_fp32 = True
        self.bias = None
        if options.balance == "bias":
            _require_biases(model, list(experts), biases)
            self.bias = BiasBalance(list(filter(None, biases)), options.bias_rate)
        dropless = {layer.experts for layer in self.own_layers if layer.router.options.capacity_factor is None}
        own = {layer.experts for layer in self.own_layers} | {m for m in experts.values() if isinstance(m, ExpertList)}
        self.rotaries = length_dependent_rotaries(model)
        self.couples_rows = (
            (self.has_balance_term and not self.is_global) or bool(own - dropless) or bool(self.rotaries)
        )
        """Whether the objective depends on which rows share a micro-batch."""
        overrules_model = options.balance != "model" and "output_router_logits" in traits.training_keywords(model)
        changes_loss = {
            "balance": is_by_layer or overrules_model,
            "balance_weight": options.balance_weight is not None,
            "z_weight": options.z_weight > 0,
        }
        self.only_in_step = [f"{name}={getattr(options, name)!r}" for name, does in changes_loss.items() if does]
        """The options that would change the loss, which a hand-written loop makes itself."""

    def watch(self, needs_logits: bool) -> RoutingWatch:
        routers = self._routers if self.terms or needs_logits else []
        return RoutingWatch(list(self._layers), list(self._layers.values()), routers)

    @contextmanager
    def poisoning_aux_loss(self) -> Iterator[None]:
        """Within it a loss is NaN if the model, or its loss_fn, adds a layer's `aux_loss` to it."""
        with ExitStack() as hooks:
            for layer in self.own_layers:
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, result: result._replace(aux_loss=result[1] * torch.nan))
                )
            yield


def _selection_bias(model: nn.Module, experts_path: str, weights: list[Weight]) -> Weight | None:
    block, count = experts_path.rpartition(".")[0], count_experts(model.get_submodule(experts_path))
    inside = (weight for weight in weights if weight.name.startswith(f"{block}." if block else ""))
    named = (weight for weight in inside if weight.slots[0][1] in ("selection_bias", *traits.SELECTION_BIASES))
    return next((weight for weight in named if weight.shape.numel() == count), None)


def _require_biases(model: nn.Module, paths: list[str], biases: list[Weight | None]) -> None:
    if not paths:
        raise ModelError(f"balance='bias', but {type(model).__name__} has no MoE layer. Use balance='none'.")
    for path, bias in zip(paths, biases, strict=True):
        if bias is None:
            raise ModelError(
                f"balance='bias' moves a selection bias, and the router of {path} has none for its experts. An export "
                "could not keep one, so the exported model would choose other experts. Use balance='layer'."
            )


def has_balance_term(model: nn.Module, options: Options) -> bool:
    return _balance_formula(model, options) is not None


def _balance_formula(model: nn.Module, options: Options) -> PooledBalance | LayerBalance | None:
    if options.balance in BY_LAYER:
        return BY_LAYER[options.balance]()
    return family_balance(model) if options.balance == "model" else None


def family_balance(model: nn.Module) -> PooledBalance | None:
    """The term that the model adds to its own loss, if its config turns one on."""
    stock = traits.stock_model(model)
    if stock is None or not getattr(config := stock.config.get_text_config(), "output_router_logits", False):
        return None
    family = next(kind for kind in type(stock).__mro__ if kind.__module__.startswith("transformers"))
    formula = getattr(sys.modules[family.__module__], "load_balancing_loss_func", None)
    if formula is None or not stock.can_generate():
        return None
    traits.require_router_logits(stock, "The balance loss that output_router_logits turns on")
    experts, k = (getattr(stock, key, None) or getattr(config, key) for key in ("num_experts", "num_experts_per_tok"))
    balance = PooledBalance(experts, k)
    # The term has to be added up stage by stage, so the family's function serves only to check ours.
    logits, mask = torch.randn(2, 6, experts, generator=torch.Generator().manual_seed(0)), torch.arange(6) < 5
    ours = balance.term(torch.stack(balance.sums(Routing(mask, scores=list(map(Scores, logits))))).sum(dim=0))
    if not traits.find_routers(stock) or not ours.allclose(formula(tuple(logits), experts, k, mask[None].long())):
        raise ModelError(f"{family.__name__} has a balance loss that Sennit cannot reproduce. Use balance='none'.")
    return balance
