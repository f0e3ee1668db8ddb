"""Runs an export on the CPU with one block's weights in memory at a time.

The model is opened without values. A hook reads a block's weights from the files just before it runs, and another
drops them afterwards. All rows go through in one pass, so a pass reads the files once. The stock model's own forward
runs, with no kernel of Sennit's.

A pass can round as a server would, and can take its experts from another model. That gives the check its yardstick for
rounding, and the wrong models that a server is likely to be running.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sennit.core.region import Region
from sennit.core.weights import Weight, list_weights
from sennit.errors import ModelError
from sennit.files.loading import Loader
from sennit.files.opening import open_model
from sennit.model import precision
from sennit.model.gpu_only_packages import keep_cpu_tensors_from_gpu_packages
from sennit.model.lora.layers import factor_names
from sennit.model.lora.wrapping import adopt
from sennit.model.structure import find_blocks, find_experts
from sennit.verification.served.servers import Continuation

GROUP = 32
"""How many neighbouring weights share a scale in the usual formats of 4 bits."""


@dataclass(frozen=True)
class Prediction:
    """A model's side of a server's continuations."""

    log_probs: list[Tensor]
    """For each new token of all continuations, those of the tokens that the server found likeliest there."""
    routes: dict[int, Tensor]
    """By the layer's number, [tokens of all rows, k]."""


class StreamedModel:
    def __init__(self, name: str, trust_remote_code: bool, revision: str | None = None) -> None:
        """`name` is a whole model or an adapter."""
        keywords: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        adoption = adopt(open_model(name, experts_implementation="eager", **keywords))
        self.model = cast(Any, adoption.model.eval())
        if not self.model.can_generate() or self.model.config.is_encoder_decoder:
            raise ModelError(f"{name} is a {type(self.model).__name__}, and --served needs a causal language model.")
        keep_cpu_tensors_from_gpu_packages(self.model)
        self._updates = adoption.adapter.updates if adoption.adapter else {}
        self._weights = {weight.name: weight for weight in list_weights(self.model)}
        self._loader = Loader(self.model, list(self._weights.values()), {})
        exceptions = precision.exceptions(self.model, torch.bfloat16)
        self._in_fp32 = {it for it in self._weights.values() if it.installed in exceptions or not it.is_parameter}
        blocks = {module: block for block in find_blocks(self.model) for module in block.modules()}
        self._by_block: dict[nn.Module | None, list[Weight]] = {}
        """Under None are the weights that no one block has, such as the embedding."""
        for weight in self._weights.values():
            owners = {blocks.get(module) for module, _ in weight.slots}
            self._by_block.setdefault(owners.pop() if len(owners) == 1 else None, []).append(weight)

    @property
    def vocabulary(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    def expert_shapes(self) -> dict[str, torch.Size]:
        stacks = [it for it in self._weights.values() if ".experts." in it.name and "_lora_" not in it.name]
        return {weight.name: weight.shape for weight in stacks}

    @torch.no_grad()
    def predict(
        self, continuations: Sequence[Continuation], bits: int = 32, experts_from: "StreamedModel | None" = None
    ) -> Prediction:
        """Below 32 bits it computes in bf16, and below 16 it also quantizes the blocks' matrices."""
        rows = [torch.tensor(each.row) for each in continuations]
        # No token attends to those after it, so padding on the right changes nothing.
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        is_real = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        routes: dict[int, Tensor] = {}

        def note_routes(layer: int, _experts: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if len(inputs) > 1 and not inputs[1].is_floating_point() and len(inputs[1]) == ids.numel():
                routes[layer] = inputs[1][is_real.flatten()]

        with ExitStack() as hooks:
            for path, experts in find_experts(self.model).items():
                if numbers := [int(part) for part in path.split(".") if part.isdigit()]:
                    hooks.enter_context(experts.register_forward_pre_hook(partial(note_routes, numbers[0])))
            hooks.enter_context(self._streaming(bits, experts_from))
            logits = self.model(input_ids=ids, use_cache=False).logits  # [rows, length, vocabulary]

        log_probs = []
        for row, continuation in zip(logits, continuations, strict=True):
            for place, likeliest in enumerate(continuation.likeliest, start=len(continuation.prompt) - 1):
                log_probs.append(row[place].float().log_softmax(-1)[list(likeliest)])
        return Prediction(log_probs, routes)

    @contextmanager
    def _streaming(self, bits: int, experts_from: "StreamedModel | None") -> Iterator[None]:
        foreign = experts_from.expert_shapes() if experts_from else {}

        def load(block: nn.Module | None, *_: Any) -> None:
            for weight in self._by_block.get(block, ()):
                source = experts_from if experts_from and weight.name in foreign else self
                value = source._value(weight.name, bits if block else max(bits, 16))
                _install(weight, nn.Parameter(value, requires_grad=False) if weight.is_parameter else value)

        def drop(block: nn.Module | None, *_: Any) -> None:
            for weight in self._by_block.get(block, ()):
                empty = torch.empty(weight.shape, device="meta")
                _install(weight, nn.Parameter(empty, requires_grad=False) if weight.is_parameter else empty)

        with ExitStack() as hooks:
            for block in self._by_block:
                if block is not None:
                    hooks.enter_context(block.register_forward_pre_hook(load))
                    hooks.enter_context(block.register_forward_hook(drop))
            load(None)
            yield
            drop(None)

    def _value(self, name: str, bits: int) -> Tensor:
        weight = self._weights[name]
        value = self._read(name)
        if not value.is_floating_point():
            return value
        is_router = name.endswith((".gate.weight", ".router.weight"))
        if bits < 16 and weight.is_parameter and value.ndim > 1 and not is_router and "_lora_" not in name:
            for matrix in value.view(-1, *value.shape[-2:]):
                matrix.copy_(quantized(matrix, bits))
        # A linear layer adds its update by itself. Stock experts know nothing of theirs.
        if name in self._updates and value.ndim == 3:
            a, b = (self._read(factor) for factor in factor_names(name))
            scale, is_transposed = self._updates[name]
            value.baddbmm_(*((a.mT, b.mT) if is_transposed else (b, a)), alpha=scale)
        return value if bits == 32 or weight in self._in_fp32 else value.bfloat16()

    def _read(self, name: str) -> Tensor:
        weight = self._weights[name]
        value = torch.empty(weight.shape, dtype=torch.float32 if weight.dtype.is_floating_point else weight.dtype)
        self._loader.read(weight, Region.whole(weight.shape), value)
        return value


def _install(weight: Weight, value: Tensor) -> None:
    for module, attribute in weight.slots:
        setattr(module, attribute, value)


def quantized(matrix: Tensor, bits: int) -> Tensor:
    """The values after a round trip through FP8 or INT4. Only the size of the error has to be like a server's."""
    groups = F.pad(matrix, (0, -matrix.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20)
    scale = largest / (torch.finfo(torch.float8_e4m3fn).max if bits == 8 else 7)
    codes = (groups / scale).to(torch.float8_e4m3fn).float() if bits == 8 else (groups / scale).round()
    return (codes * scale).flatten(1)[:, : matrix.shape[1]]
