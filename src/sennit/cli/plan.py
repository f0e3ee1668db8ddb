"""`sennit plan`."""

import json as json_format
import shlex
import sys
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from sennit.errors import ModelError, SennitError
from sennit.options import Options, require_count
from sennit.plan.workload import Speeds, Workload, parse_bytes, parse_tokens
from sennit.train.settings import DEFAULT_BATCH, WITH_COMMAS, OptimizerName, parse_overrides

LENGTH = 2048
"""What train fills its sequences to, on any large data of ordinary rows."""
SUGGESTED_LORA_RANK = 8


def plan(
    model: str,
    *,
    ranks: int,
    memory: str,
    ranks_per_host: int = 8,
    batch: int | None = None,
    seq_len: int | None = None,
    tokens: str = "100M",
    objective: Literal["sft", "dpo"] = "sft",
    balance: Literal["model", "layer", "global", "bias", "none"] = "model",
    micro_batch: int | None = None,
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    lora_rank: int | None = None,
    quantize: Literal["nf4", "int8"] | None = None,
    optimizer: OptimizerName | None = None,
    offload: Annotated[tuple[str, ...] | None, WITH_COMMAS] = None,
    host_memory: str | None = None,
    device: Literal["cuda", "cpu"] = "cuda",
    tflops: float | None = None,
    link: float | None = None,
    network: float | None = None,
    top: int = 5,
    json: bool = False,
    revision: str | None = None,
    override: tuple[str, ...] = (),
    trust_remote_code: bool = False,
) -> None:
    """List the layouts that fit, best first. It reads only the config, and starts no ranks.

    Parameters
    ----------
    model
        A Hub name or a folder.
    ranks
        Ranks on all machines together.
    memory
        One rank's memory, such as 80GiB.
    ranks_per_host
        Ranks on one machine.
    batch
        Sequences in a step, over all ranks. By default 8, as in train, in layouts that then leave no rank idle.
    seq_len
        Tokens in a sequence. By default 2,048, or the most that the model takes.
    tokens
        Tokens in the whole run, such as 50M or 2B, for the estimate of hours.
    objective
        As in train. With dpo a batch counts pairs, and the time includes the reference's pass.
    balance
        As in train. global runs passes ahead, for the experts' counts.
    micro_batch
        Rows in one forward pass. By default the plan chooses, unless a balance term makes it part of the objective.
    precision
        The type of weights and activations in a pass. auto is bf16 on CUDA and fp32 on the CPU.
    lora_rank
        Plan for LoRA adapters of this rank.
    quantize
        Plan for frozen experts in 4 or 8 bits. It changes the model, so a plan never chooses it.
    optimizer
        By default adamw or, if nothing fits with that, lean-adamw.
    offload
        What waits in host memory, such as optimizer,activations, or none. By default as little as lets a layout fit.
    host_memory
        One machine's host memory, such as 256GiB. By default as much as an offload takes.
    device
        What the ranks will run on.
    tflops
        TFLOP/s that a rank reaches, for the estimate of time.
    link
        GB/s that a rank sends inside its machine.
    network
        GB/s that a rank sends to other machines.
    top
        How many layouts to list.
    json
        Print the plan as JSON.
    revision
        The model's branch, tag or commit on the Hub.
    override
        KEY=VALUE to change in the model's config. Repeat the flag for more.
    trust_remote_code
        Run the Python code that comes with the model.
    """
    for name, count in {"top": top, "lora_rank": lora_rank, "seq_len": seq_len, "batch": batch}.items():
        require_count(name, 1 if count is None else count)
    by_device: Literal["bf16", "fp32"] = "bf16" if device == "cuda" else "fp32"
    options = Options(precision=by_device if precision == "auto" else precision, micro_batch=micro_batch)
    options = replace(options, quantize=quantize, offload=tuple(kind for kind in offload or () if kind != "none"))
    options = replace(options, balance=balance)
    given = {"tflops": tflops, "link": link, "network": network}
    speeds = replace(Speeds.usual(device, options.precision), **{k: v for k, v in given.items() if v is not None})
    task = Workload(ranks, ranks_per_host, parse_bytes(memory), batch or DEFAULT_BATCH, LENGTH, device, speeds)
    task = replace(task, fills_ranks=batch is None)
    task = replace(task, host_memory=parse_bytes(host_memory, "host_memory") if host_memory else None)
    overrides = parse_overrides(override)
    all_tokens = parse_tokens(tokens)

    from sennit.files.adapters import AdapterFolder
    from sennit.files.opening import read_config
    from sennit.files.quantization.config import format_of
    from sennit.model.building.from_config import build_model, stored_dtype, with_overrides
    from sennit.model.lora import add_lora
    from sennit.model.lora.wrapping import import_peft
    from sennit.model.quantizing import format_like
    from sennit.model.towers import find_towers
    from sennit.plan.anatomy import Anatomy
    from sennit.plan.listing import as_text, describe, layout_flags
    from sennit.plan.search import Estimate, Saving, best_layouts, savings
    from sennit.train.model import require_trainable
    from sennit.train.objectives import OBJECTIVES

    kind = OBJECTIVES[objective]
    options = replace(options, rows_together=kind.rows_per_example)
    task = replace(task, batch=task.batch * kind.rows_per_example)
    task = replace(task, reference_passes=kind.reference_passes, recomputes_logits=kind.recomputes_logits)
    config = read_config(model, trust_remote_code, {"revision": revision})
    quant_format = None
    try:
        quant_format = format_of(config.to_dict(), model)
    except ModelError as error:
        print(f"{error} This plan is for a 16-bit copy.", file=sys.stderr)
    config = with_overrides(config, overrides)
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or LENGTH
    task = replace(task, seq_len=seq_len or min(LENGTH, longest))
    shipped = partial(format_like, quant_format.like) if quant_format else None
    is_adapter = bool(AdapterFolder.at(model))

    def best(lora_rank: int | None, options: Options, ways: list[Saving], count: int) -> list[Estimate]:
        skeleton = build_model(deepcopy(config), trust_remote_code, {})
        require_trainable(skeleton, model, task.seq_len)
        for tower in find_towers(skeleton).values():
            tower.requires_grad_(False)  # As in a new run.
        if lora_rank:
            skeleton = add_lora(skeleton, lora_rank)
        elif is_adapter:
            peft = import_peft(f"The adapter in {model}")
            trainable = replace(peft.LoraConfig.from_pretrained(model), inference_mode=False)
            skeleton = peft.get_peft_model(skeleton, trainable)
        anatomy = Anatomy(skeleton, task, options, stored_dtype(config), shipped)
        return best_layouts(anatomy, task, options, count, ways)

    def without_offload() -> str | None:
        """Flags for LoRA, or else for LoRA on NF4 experts, if that fits."""
        rank = lora_rank or (None if is_adapter else SUGGESTED_LORA_RANK)
        for lighter in (options, replace(options, quantize="nf4")):
            with suppress(SennitError):
                (first,) = best(rank, lighter, [Saving(), Saving(offload=("activations",))], 1)
                return f"{_flags([('lora-rank', rank), ('quantize', lighter.quantize)])} {layout_flags(first)}".strip()
        return None

    estimates = best(lora_rank, options, savings(task, optimizer, None if offload is None else options.offload), top)
    passed_on = [("lora-rank", lora_rank), ("quantize", quantize), ("revision", revision)]
    passed_on += [("override", each) for each in override]
    passed_on += [("objective", objective)] * (objective != "sft") + [("balance", balance)] * (balance != "model")
    described = describe(estimates, all_tokens, _flags(passed_on) + " --trust-remote-code" * trust_remote_code)
    if offload is None and {"optimizer", "weights"} & {*estimates[0].step.options.offload}:
        described["without_offload"] = without_offload()
    print(json_format.dumps(described, indent=2) if json else as_text(described))


def _flags(values: list[tuple[str, Any]]) -> str:
    return "".join(f" --{name} {shlex.quote(str(value))}" for name, value in values if value)
