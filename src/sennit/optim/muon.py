"""Muon: momentum, made orthogonal for each matrix. AdamW takes the weights that are no matrices."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from sennit.core.weights import DTYPES, Weight
from sennit.core.world import World
from sennit.errors import OptionError
from sennit.optim.matrices import MatrixExchange
from sennit.options import require_choice, require_count, require_fraction, require_number

# The quintic of Jordan et al., as torch.optim.Muon has it.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
LEAST_NORM = 1e-7
ELEMENTS_AT_ONCE = 2**26
NOT_FOR_MUON = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` for every layout. A weight of three dimensions is a stack of matrices, one for each expert.

    Vectors, and groups with `use_muon=False`, get AdamW with `betas` and `eps`. Pass a model in place of parameters,
    and its embeddings, head, convolutions and biases go into such a group. `precision` is the Newton-Schulz steps'.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        *,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        precision: str = "bf16",
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            require_number(name, value, allow_zero=True)
        for name, value in (("momentum", momentum), ("betas[0]", betas[0]), ("betas[1]", betas[1])):
            require_fraction(name, value)
        require_count("ns_steps", ns_steps)
        require_choice("adjust_lr_fn", adjust_lr_fn, ("original", "match_rms_adamw", None))
        require_choice("precision", precision, ("bf16", "fp32"))
        if isinstance(params, nn.Module):
            matrices = hidden_matrices(params)
            trainable = [each for each in params.parameters() if each.requires_grad]
            params = [
                {"params": [each for each in trainable if (each in matrices) == use_muon], "use_muon": use_muon}
                for use_muon in (True, False)
            ]
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"precision": precision, "use_muon": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # `parallelize` leaves these two, since a parameter is then only a part of a weight.
        records: Mapping[Tensor, Weight] = vars(self).get("_sennit_weights", {})
        world: World | None = vars(self).get("_sennit_world")
        done = set(self._step_cut_weights(records, world) if world and world.size > 1 else ())
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None or not parameter.numel() or parameter in done:
                    continue
                if _gets_muon(parameter, group):
                    self._step_whole_matrices(parameter, group, world.device if world else parameter.device)
                else:
                    self._step_adamw(parameter, group)
        return loss

    def _step_whole_matrices(self, parameter: Tensor, group: dict[str, Any], device: torch.device) -> None:
        direction = self._direction(parameter, group)
        shape = parameter.shape[-2:]
        # A GPU needs many experts at once to be busy. A CPU does not, and its rounding may follow their number.
        count = max(1, ELEMENTS_AT_ONCE // shape.numel()) if device.type != "cpu" else 1
        pieces = (each.view(-1, *shape).split(count) for each in (parameter, direction.contiguous()))
        for stored, some in zip(*pieces, strict=True):
            _move(stored, orthogonalize(some.to(device), group), group, shape)

    def _step_cut_weights(self, records: Mapping[Tensor, Weight], world: World) -> list[Tensor]:
        """Returns the parameters that it has dealt with. Every rank joins in, also for weights that it lacks."""
        exchange = vars(self).setdefault("_sennit_exchange", MatrixExchange(world))
        mine = {
            records[parameter].name: (parameter, group)
            for group in self.param_groups
            for parameter in group["params"]
            if _gets_muon(parameter, group) and parameter.numel()
        }
        exchange.survey([records[parameter] for parameter, _ in mine.values()])
        # The rank that works on a weight may hold none of it, and so not know its group.
        kinds = {(group["precision"], group["ns_steps"]) for group in self.param_groups if group["use_muon"]}
        if exchange.cut and len(kinds) > 1:
            raise OptionError("Muon's groups differ in precision or ns_steps. Give them all the same.")
        settings = next((group for group in self.param_groups if group["use_muon"]), self.defaults)
        for weights in exchange.rounds():
            held = {weight.name: mine[weight.name] for weight in weights if weight.name in mine}
            directions = {
                name: torch.zeros_like(parameter) if parameter.grad is None else self._direction(parameter, group)
                for name, (parameter, group) in held.items()
            }
            updates = exchange.map(
                weights, directions, lambda whole: orthogonalize(whole, settings), DTYPES[settings["precision"]]
            )
            for name, (parameter, group) in held.items():
                if parameter.grad is not None:
                    _move(parameter, updates[name], group, records[parameter].shape[-2:])
        return [parameter for name, (parameter, _) in mine.items() if name in exchange.cut]

    def _direction(self, parameter: Any, group: dict[str, Any]) -> Tensor:
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        momentum = state["momentum_buffer"].lerp_(parameter.grad, 1 - group["momentum"])
        return parameter.grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum

    def _step_adamw(self, parameter: Any, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if "exp_avg" not in state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(parameter))
            state.update(exp_avg_sq=torch.zeros_like(parameter))
        (beta1, beta2) = group["betas"]
        rates = {key: group[key] for key in ("lr", "weight_decay", "eps")}
        tensors = [parameter], [parameter.grad], [state["exp_avg"]], [state["exp_avg_sq"]], list[Tensor]()
        adamw(*tensors, [state["step"]], amsgrad=False, beta1=beta1, beta2=beta2, maximize=False, **rates)


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The weights that Muon is meant for: matrices, but no embedding, head, convolution or stack of biases."""
    modules: list[Any] = list(model.modules())
    heads = [each.get_output_embeddings() for each in modules if hasattr(each, "get_output_embeddings")]
    others = [*filter(None, heads), *(each for each in modules if isinstance(each, NOT_FOR_MUON))]
    left_out = {parameter for module in others for parameter in module.parameters()}
    named = model.named_parameters()
    return {each for name, each in named if each.ndim > 1 and not name.endswith("bias")} - left_out


def orthogonalize(matrices: Tensor, group: Mapping[str, Any]) -> Tensor:
    """[..., rows, columns]: each matrix with its singular values brought close to 1, by Newton-Schulz steps."""
    (a, b, c) = COEFFICIENTS
    (rows, columns) = matrices.shape[-2:]
    x = matrices.to(DTYPES[group["precision"]]).reshape(-1, rows, columns).squeeze(0)
    x = x.mT if rows > columns else x
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=LEAST_NORM)
    add_matmul = torch.addmm if x.ndim == 2 else torch.baddbmm
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = add_matmul(x, add_matmul(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if rows > columns else x).reshape(matrices.shape)


def _gets_muon(parameter: Tensor, group: Mapping[str, Any]) -> bool:
    return group["use_muon"] and parameter.ndim > 1


def _move(stored: Tensor, update: Tensor, group: Mapping[str, Any], matrix: torch.Size) -> None:
    (rows, columns) = matrix
    lr = float(group["lr"])
    matches_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
    scale = 0.2 * math.sqrt(max(matrix)) if matches_adamw else math.sqrt(max(1, rows / columns))
    stored.mul_(1 - lr * group["weight_decay"]).add_(update.to(stored.device), alpha=-lr * scale)
