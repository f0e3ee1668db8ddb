"""The engine's options: the one definition behind keywords, flags and config keys."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

from sennit.errors import OptionError

AXES = ("pp", "dp", "tp")
OFFLOADS = ("optimizer", "weights", "activations")
QUANTIZED_FORMATS = ("fp8", "mxfp4", "int4")
"""Those that an export can write of a model that does not ship in them."""
ELSEWHERE = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs num_epochs",
    "steps": "max_steps",
    "batch": "batch_size global_batch_size train_batch_size",
    "micro_batch": "per_device_train_batch_size micro_batch_size gradient_accumulation_steps",
    "seq_len": "max_length max_seq_length sequence_len cutoff_len",
    "out": "output_dir",
    "clip": "max_grad_norm",
    "warmup": "warmup_ratio",
    "lr_schedule": "lr_scheduler_type",
    "recompute": "gradient_checkpointing",
    "precision": "bf16 fp16",
    "lora_rank": "lora_r",
    "lora_targets": "lora_target_modules target_modules",
    "save_every": "save_steps",
    "eval_every": "eval_steps",
    "keep": "save_total_limit",
    "nproc": "nproc_per_node num_gpus",
}
"""What transformers, TRL and Axolotl call our options."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to lay out and run a training step."""

    ep: int = 1
    """Ranks that share out each layer's experts."""
    tp: int = 1
    """Ranks that share out each attention, dense MLP, embedding and head."""
    pp: int = 1
    """Ranks that share out the layers, as the stages of a pipeline."""
    cp: int = 1
    """Ranks that share out each row's tokens."""
    zero: Literal[0, 1, 2, 3] = 1
    """0 replicates; 1 shards optimizer state; 2 also gradients; 3 also parameters."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type of weights and activations in a pass. Master weights and gradient sums stay fp32."""
    micro_batch: int | None = None
    """Rows in one forward pass. By default a rank's share, cut to fill a pipeline; 1 if part of the objective."""
    rows_together: int = 1
    """Runs of this many rows, such as a preference pair, always share a pass."""
    apart_from: int | None = None
    """A batch with more columns than this runs one row in each pass, so that a long row lengthens no other."""
    clip: float | None = None
    """Limit on the global gradient norm."""
    recompute: bool = False
    """Keep only each block's input, and run the block again in backward."""
    recompute_keeps: Literal["input", "attention", "dense"] = "input"
    """What a recomputed block keeps: also attention's output, or all but the experts' part. Those turn recompute on."""
    offload: tuple[str, ...] = ()
    """What waits in host memory: any of optimizer, weights and activations. The last turns recompute on."""
    quantize: Literal["nf4", "int8"] | None = None
    """Pack the frozen experts into 4 or 8 bits. This rounds them, and so changes the model."""
    qat: Literal["source", "fp8", "mxfp4", "int4"] | None = None
    """Train through the rounding of a quantized export: the source's own format, or this one. It turns recompute on."""
    compile: bool = False
    """Run the dense parts of each block through torch.compile."""
    kernels: Literal["auto", "torch", "triton"] = "auto"
    """On a GPU: the fastest kernels that pass a trial there, PyTorch's operators alone, or Sennit's Triton kernels."""
    schedule: Literal["1f1b", "gpipe", "interleaved", "zero-bubble"] = "1f1b"
    """The order in which a pipeline runs its micro-batches."""
    cut: tuple[int, ...] | None = None
    """The number of layers in each stage. By default as even as can be."""
    order: tuple[str, ...] = AXES
    """The axes of the grid of ranks. Neighbouring ranks differ in the last."""
    balance: Literal["model", "layer", "global", "bias", "none"] = "model"
    """How to keep the experts' load even."""
    balance_weight: float | None = None
    """Weight of the balance term. By default the model config's, or 0.01 for "layer" and "global" if that has none."""
    bias_rate: float = 1e-3
    """How far balance="bias" moves a selection bias in a step."""
    z_weight: float = 0.0
    """Weight of the routers' z-loss, which keeps their logits small."""
    rebalance_every: int | None = None
    """Steps between moves of experts that even out the ranks' load. By default experts stay where they are."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal:
                require_choice(field.name, value, get_args(field.type))
            elif field.type is bool:
                require_choice(field.name, value, (True, False))
        for name in ("ep", "tp", "pp", "cp", "rows_together"):
            require_count(name, getattr(self, name))
        for name, example in (("cut", "[6, 6]"), ("order", repr(AXES)), ("offload", "['optimizer']")):
            if isinstance(value := getattr(self, name), list | tuple):
                object.__setattr__(self, name, tuple(value))
            elif value is not None or name == "order":
                raise OptionError(f"{name}={value!r} must be a list, such as {example}.")
        for kind in self.offload or ():
            require_choice("offload", kind, OFFLOADS)
        object.__setattr__(self, "offload", tuple(kind for kind in OFFLOADS if kind in (self.offload or ())))
        require_choice("quantize", self.quantize, ("nf4", "int8", None))
        require_choice("qat", self.qat, ("source", *QUANTIZED_FORMATS, None))
        if self.recompute_keeps == "dense" and {"weights", "activations"} & {*self.offload}:
            raise OptionError(
                "recompute_keeps='dense' runs only the experts again, and offloading weights or activations works on "
                "whole blocks. Use recompute_keeps='attention', or offload only the optimizer."
            )
        if self.compile and self.pp > 1 and self.schedule == "zero-bubble":
            raise OptionError(
                "compile=True finds the gradients of inputs and weights together, and schedule='zero-bubble' needs "
                "them apart. Use another schedule, or compile=False."
            )
        for layers in self.cut or ():
            require_count("A stage of cut", layers)
        for name in ("micro_batch", "apart_from", "rebalance_every"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if (self.micro_batch or 0) % self.rows_together:
            raise OptionError(
                f"micro_batch={self.micro_batch} would part runs of {self.rows_together} rows that must stay together. "
                f"Use a multiple of {self.rows_together}."
            )
        if self.clip is not None:
            require_number("clip", self.clip)
        require_number("bias_rate", self.bias_rate)
        require_number("z_weight", self.z_weight, allow_zero=True)
        if self.balance_weight is not None:
            require_number("balance_weight", self.balance_weight, allow_zero=True)

    @property
    def recomputes(self) -> bool:
        """Without it, `qat` would keep a rounded copy of every block's weights for backward."""
        return self.recompute or self.recompute_keeps != "input" or "activations" in self.offload or bool(self.qat)

    @property
    def stages(self) -> int:
        """The interleaved schedule gives each rank two stages, or as many as `cut` has for it."""
        if self.schedule != "interleaved" or self.pp == 1:
            return self.pp
        return self.pp * max(2, len(self.cut or ()) // self.pp)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        refuse_unknown(keywords, [field.name for field in fields(cls)], "option")
        return cls(**keywords)


def refuse_unknown(given: Iterable[str], known: Iterable[str], kind: str) -> None:
    names = sorted(known)
    for name in given:
        if name not in names:
            raise OptionError(f"There is no {kind} {name!r}. The nearest is {nearest_name(str(name), names)!r}.")


def nearest_name(name: str, known: Collection[str]) -> str:
    """By meaning if another trainer has that name, and else by spelling."""
    others = {theirs: ours for ours, names in ELSEWHERE.items() if ours in known for theirs in names.split()}
    (nearest,) = difflib.get_close_matches(name.lower().replace("-", "_"), [*known, *others], n=1, cutoff=0)
    return nearest if nearest in known else others[nearest]


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    # True == 1 in Python, and zero=True is a mistake.
    if not any(value == choice and type(value) is type(choice) for choice in choices):
        raise OptionError(f"{name}={value!r} is not a choice. Use {one_of(map(repr, choices))}.")


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise OptionError(f"{name}={value!r} must be a whole number, {least} or more.")


def require_number(name: str, value: object, allow_zero: bool = False) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or value < 0 or (value == 0 and not allow_zero):  # type: ignore[operator]
        raise OptionError(f"{name}={value!r} must be a number {'of 0 or more' if allow_zero else 'above 0'}.")


def require_fraction(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise OptionError(f"{name}={value!r} must be a number from 0 to below 1, such as 0.9.")


def one_of(values: Iterable[object]) -> str:
    """Values as a phrase: "1, 2 or 4"."""
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last
