"""`sennit plan`."""

import json as json_format
import shlex
import sys
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from sennit.errors import ModelError
from sennit.options import Options, require_count
from sennit.plan.workload import Speeds, Workload, parse_bytes
from sennit.train.settings import WITH_COMMAS, OptimizerName, parse_overrides

ROWS_FOR_A_RANK, LENGTH = 4, 2048


def plan(
    model: str,
    *,
    ranks: int,
    memory: str,
    ranks_per_host: int = 8,
    batch: int | None = None,
    seq_len: int | None = None,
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
        Sequences in a step, over all ranks. By default 4 for each rank.
    seq_len
        Tokens in a sequence. By default 2,048, or the most that the model takes.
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
    given = {"tflops": tflops, "link": link, "network": network}
    speeds = replace(Speeds.usual(device, options.precision), **{k: v for k, v in given.items() if v is not None})
    task = Workload(
        ranks, ranks_per_host, parse_bytes(memory), batch or ROWS_FOR_A_RANK * ranks, LENGTH, device, speeds
    )
    task = replace(task, host_memory=parse_bytes(host_memory, "host_memory") if host_memory else None)
    overrides = parse_overrides(override)

    from sennit.files.adapters import AdapterFolder
    from sennit.files.opening import read_config
    from sennit.files.quantized import format_of
    from sennit.model.building import build_model, stored_dtype, with_overrides
    from sennit.model.lora import add_lora, import_peft
    from sennit.model.quantizing import packing_like
    from sennit.model.towers import find_towers
    from sennit.plan.anatomy import Anatomy
    from sennit.plan.listing import as_text, describe
    from sennit.plan.search import best_layouts, savings
    from sennit.train.model import require_trainable

    config = read_config(model, trust_remote_code, {"revision": revision})
    packing = None
    try:
        packing = format_of(config.to_dict(), model)
    except ModelError as error:
        print(f"{error} This plan is for a 16-bit copy.", file=sys.stderr)
    skeleton = build_model(with_overrides(config, overrides), trust_remote_code, {})
    longest = getattr(skeleton.config.get_text_config(), "max_position_embeddings", None) or LENGTH
    task = replace(task, seq_len=seq_len or min(LENGTH, longest))
    require_trainable(skeleton, model, task.seq_len)
    for tower in find_towers(skeleton).values():
        tower.requires_grad_(False)  # As in a new run.
    if lora_rank:
        skeleton = add_lora(skeleton, lora_rank)
    elif AdapterFolder.at(model):
        peft = import_peft(f"The adapter in {model}")
        skeleton = peft.get_peft_model(skeleton, replace(peft.LoraConfig.from_pretrained(model), inference_mode=False))
    shipped = partial(packing_like, packing.like) if packing else None
    anatomy = Anatomy(skeleton, task, options, stored_dtype(config), shipped)
    ways = savings(task, optimizer, None if offload is None else options.offload)
    passed_on = [("lora-rank", lora_rank), ("quantize", quantize), ("revision", revision)]
    passed_on += [("override", each) for each in override]
    flags = "".join(f" --{name} {shlex.quote(str(value))}" for name, value in passed_on if value)
    flags += " --trust-remote-code" * trust_remote_code
    described = describe(best_layouts(anatomy, task, options, top, ways), flags)
    print(json_format.dumps(described, indent=2) if json else as_text(described))
