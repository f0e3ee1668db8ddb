"""Works out, from the options and the model, what keeps the experts' load even.

A balance term is computed in two parts. `sums` are what it needs of this rank's routers, and they add up over a
pipeline's stages. `values` makes the terms from the sums of all layers.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from sennit.core.weights import Precision, Weight
from sennit.errors import ModelError
from sennit.model import traits
from sennit.model.structure import count_experts, find_experts
from sennit.moe.experts import ExpertList
from sennit.moe.layer import MoE
from sennit.options import Options
from sennit.probe.routers import matches_family_balance
from sennit.routing.recorder import Routing, RoutingRecorder, Scores
from sennit.routing.terms import BiasBalance, GlobalBalance, LayerBalance, PooledBalance, Term, ZLoss

DEFAULT_WEIGHT = 0.01
BY_LAYER = {"layer": LayerBalance, "global": GlobalBalance}


class Balancing:
    """Made before any collective. Refuses a mode that the model's routers cannot serve."""

    def __init__(self, model: nn.Module, weights: list[Weight], options: Options, always_pooled: bool = False) -> None:
        """With `always_pooled`, `balance="model"` means Mixtral's term for any family that shows router logits."""
        experts = find_experts(model)
        self._layers = {module: count_experts(module) for module in experts.values()}
        self.own_layers = [module for module in model.modules() if isinstance(module, MoE)]
        self._routers = [*traits.find_routers(model), *((layer.router, 0) for layer in self.own_layers)]
        self.terms = _choose_terms(model, options, always_pooled)
        self.has_balance_term = any(term.name == "aux_loss" for term in self.terms)
        self.is_global = options.balance == "global"
        if options.balance in BY_LAYER:
            self._require_router_logits(model, f"balance={options.balance!r}")
        elif options.z_weight:
            self._require_router_logits(model, "z_weight")

        biases = [_selection_bias(model, path, weights) for path in experts]
        for bias in filter(None, biases):
            bias.precision = Precision.FP32
        self.bias = None
        if options.balance == "bias":
            _require_biases(model, list(experts), biases)
            self.bias = BiasBalance(list(filter(None, biases)), options.bias_rate)

        self.couples_rows = (self.has_balance_term and not self.is_global) or self._may_drop_tokens()
        """Whether the objective depends on which rows share a micro-batch."""
        self.only_in_step = _options_that_change_the_loss(model, options)
        """A hand-written loop makes its own loss, and so cannot honour these."""

    @property
    def width(self) -> int:
        """Of `sums`. It is never 0, since a pipeline's stages always send them."""
        return sum(self._widths)

    def recorder(self, shows_logits: bool) -> RoutingRecorder:
        """`shows_logits` says that the loss wants the routers' logits too."""
        routers = self._routers if self.terms or shows_logits else []
        return RoutingRecorder(list(self._layers), list(self._layers.values()), routers)

    def sums(self, routing: Routing, device: torch.device) -> Tensor:
        """All terms', end to end."""
        zeros = torch.zeros(self.width, device=device)
        if not self.terms:
            return zeros
        by_term = []
        for term, zero in zip(self.terms, zeros.split(self._widths), strict=True):
            by_term.append(torch.stack([zero, *term.formula.sums(routing)]).sum(0))
        return torch.cat(by_term)

    def values(self, sums: Tensor, token_share: float, weight: float) -> list[Tensor]:
        """A micro-batch's part of each term of the batch, times `weight`. It has `token_share` of the tokens."""
        values = []
        for term, its_sums in zip(self.terms, sums.split(self._widths), strict=False):
            # A global term is a sum over tokens already. The others are means over the micro-batch.
            share = 1 if isinstance(term.formula, GlobalBalance) else token_share
            values.append(term.formula.term(its_sums) * (weight * share))
        return values

    @property
    def _widths(self) -> list[int]:
        return [term.formula.width for term in self.terms] or [1]

    def _require_router_logits(self, model: nn.Module, option: str) -> None:
        traits.require_router_logits(model, option)
        if not self._layers or len(self._routers) != len(self._layers):
            raise ModelError(
                f"{option} needs each MoE layer's router logits, and {type(model).__name__} shows those of "
                f"{len(self._routers)} routers for {len(self._layers)} MoE layers. Leave it out."
            )

    def _may_drop_tokens(self) -> bool:
        """Under a capacity, which of a row's tokens are dropped depends on the rows beside it."""
        dropless = {layer.experts for layer in self.own_layers if layer.router.options.capacity_factor is None}
        with_own_router = {layer.experts for layer in self.own_layers}
        lists = {module for module in self._layers if isinstance(module, ExpertList)}
        return bool((with_own_router | lists) - dropless)


def _choose_terms(model: nn.Module, options: Options, always_pooled: bool) -> list[Term]:
    terms = []
    is_pooled = always_pooled and options.balance == "model"
    if formula := _pooled_balance(model) if is_pooled else _balance_formula(model, options):
        weight = options.balance_weight
        if weight is None:
            weight = traits.configured_balance_weight(model) or (DEFAULT_WEIGHT if options.balance in BY_LAYER else 0.0)
        terms.append(Term(formula, weight, "aux_loss"))
    if options.z_weight:
        terms.append(Term(ZLoss(), options.z_weight, "z_loss"))
    return terms


def _options_that_change_the_loss(model: nn.Module, options: Options) -> list[str]:
    overrules_model = options.balance != "model" and "output_router_logits" in traits.training_keywords(model)
    changes_loss = {
        "balance": options.balance in BY_LAYER or overrules_model,
        "balance_weight": options.balance_weight is not None,
        "z_weight": options.z_weight > 0,
    }
    return [f"{name}={getattr(options, name)!r}" for name, does in changes_loss.items() if does]


def _selection_bias(model: nn.Module, experts_path: str, weights: list[Weight]) -> Weight | None:
    block = experts_path.rpartition(".")[0]
    count = count_experts(model.get_submodule(experts_path))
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


def _pooled_balance(model: Any) -> PooledBalance | None:
    layers = list(find_experts(model).values())
    if not (layers and traits.find_routers(model)):
        return None
    return PooledBalance(count_experts(layers[0]), model.config.get_text_config().num_experts_per_tok)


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

    def ours(logits: Tensor, is_token: Tensor) -> Tensor:
        routing = Routing(is_token, scores=list(map(Scores, logits)))
        return balance.term(torch.stack(balance.sums(routing)).sum(dim=0))

    # The term has to be added up stage by stage, so the family's function serves only to check ours.
    if not traits.find_routers(stock) or not matches_family_balance(ours, formula, experts, k):
        raise ModelError(f"{family.__name__} has a balance loss that Sennit cannot reproduce. Use balance='none'.")
    return balance
