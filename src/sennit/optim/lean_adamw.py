"""AdamW in 12 bytes for each parameter."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sennit.core.region import Region
from sennit.core.weights import Weight
from sennit.errors import ModelError, OptionError
from sennit.kernels.lean_adamw.step import Rates, SplitMaster, lean_adamw_step
from sennit.kernels.table import Kernel
from sennit.options import require_number

STATE_TYPES = {"exp_avg": torch.bfloat16, "exp_avg_sq": torch.bfloat16, "remainder": torch.int16}


class LeanAdamW(torch.optim.Optimizer):
    """AdamW with both moments in bf16. They are rounded up or down by a hash of the element's place and of the step.

    Weights lose no digit: a bf16 parameter is the upper half of an fp32 one, whose other 16 bits are kept beside it.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            require_number(name, value, allow_zero=True)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise OptionError(f"betas={betas!r} must be two numbers from 0 to below 1, such as (0.9, 0.999).")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # `parallelize` leaves these, since each parameter is then only a part of a weight.
        records: Mapping[Tensor, Weight] = vars(self).get("_sennit_weights", {})
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.numel():
                    self._update(parameter, group, records.get(parameter))
        return loss

    def _update(self, parameter: Any, group: dict[str, Any], record: Weight | None) -> None:
        if parameter.dtype not in (torch.float32, torch.bfloat16) or not parameter.is_contiguous():
            raise ModelError(f"LeanAdamW takes dense fp32 and bf16 parameters, and got one of {parameter.dtype}.")
        state = self.state[parameter]
        values = record and record.values
        step = state["step"] = state.get("step", 0) + 1
        tensors = [parameter.grad.float().contiguous(), *(self._state(parameter, key) for key in list(STATE_TYPES)[:2])]
        tensors.append(parameter)
        if parameter.dtype == torch.bfloat16:
            tensors.append(values.remainder if isinstance(values, SplitMaster) else self._state(parameter, "remainder"))
        (beta1, beta2) = group["betas"]
        lr = float(group["lr"])
        rates = Rates(
            *(beta1, 1 - beta1, beta2, 1 - beta2, (1 - beta2**step) ** -0.5, group["eps"]),
            decay=1 - lr * group["weight_decay"],
            step_size=lr / (1 - beta1**step),
        )
        shape, region = (record.shape, record.region) if record else (parameter.shape, Region.whole(parameter.shape))
        starts, columns = region.places(shape, parameter.device)
        keys = (starts + zlib.crc32(step.to_bytes(8))).int(), columns.int()
        kernel: Kernel | None = vars(self).get("_sennit_kernel")
        update = kernel.implementation if kernel and parameter.is_cuda else lean_adamw_step
        update(rates, *keys, *(each.view(len(starts), len(columns)) for each in tensors))

    def _state(self, parameter: Tensor, key: str) -> Tensor:
        state = self.state[parameter]
        dtype = STATE_TYPES[key]
        state[key] = state[key].to(dtype).contiguous() if key in state else torch.zeros_like(parameter, dtype=dtype)
        return state[key]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch would give all state its parameter's type, and so round the remainders."""
        super().load_state_dict(state_dict)
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for number, parameter in zip(saved["params"], group["params"], strict=True):
                for key in STATE_TYPES.keys() & state_dict["state"].get(number, {}).keys():
                    self.state[parameter][key] = state_dict["state"][number][key].to(parameter.device, copy=True)
