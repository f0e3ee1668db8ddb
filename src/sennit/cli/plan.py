"""`sennit plan`."""

import json as json_format
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from sennit.errors import ModelError, OptionError, SennitError
from sennit.options import Options, require_count
from sennit.plan.workload import Speeds, Workload, parse_bytes, parse_tokens
from sennit.sampling.options import RlOptions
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
    objective: Literal["sft", "dpo", "grpo", "reward"] = "sft",
    generations: int = 8,
    kl: float = 0.0,
    with_vllm: bool = False,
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
        As in train. With dpo and reward a batch counts pairs, and with grpo prompts.
    generations
        For grpo: the answers to each prompt. --seq-len is then a prompt and its answer together.
    kl
        For grpo: as in train. Without LoRA it takes a frozen copy of the model.
    with_vllm
        For grpo: a server samples, on GPUs of its own. Otherwise the ranks need room for a key-value cache.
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
    if objective != "grpo" and (generations != 8 or kl or with_vllm):
        raise OptionError("--generations, --kl and --with-vllm are for --objective grpo. Add that, or leave them out.")
    RlOptions(generations=generations, kl=kl)
    generations = generations if objective == "grpo" else 1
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

    from sennit.core.weights import DTYPES
    from sennit.files.adapters import AdapterFolder
    from sennit.files.mirror import local_name
    from sennit.files.opening import open_model, read_config
    from sennit.files.quantization.config import format_of
    from sennit.model.building.from_config import stored_dtype, with_overrides
    from sennit.model.lora import add_lora
    from sennit.model.lora.wrapping import import_peft
    from sennit.model.quantizing import format_like
    from sennit.model.towers import find_towers
    from sennit.plan.anatomy import Anatomy
    from sennit.plan.listing import as_text, describe, layout_flags
    from sennit.plan.search import Estimate, Saving, best_layouts, savings
    from sennit.train.model import require_trainable
    from sennit.train.objectives import OBJECTIVES
    from sennit.train.target import why_apart

    kind = OBJECTIVES[objective]
    options = replace(options, rows_together=kind.rows_per_example)
    task = replace(task, batch=task.batch * kind.rows_per_example)
    task = replace(task, reference_passes=kind.reference_passes, recomputes_logits=kind.recomputes_logits)
    if objective == "grpo":
        task = replace(task, batch=task.batch * generations, reference_passes=int(kl > 0))
        task = replace(task, sampled_rows=0 if with_vllm else RlOptions.sampler_rows)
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
        skeleton = open_model(config, trust_remote_code=trust_remote_code)
        require_trainable(skeleton, model, task.seq_len)
        for tower in find_towers(skeleton).values():
            tower.requires_grad_(False)  # As in a new run.
        if lora_rank:
            skeleton = add_lora(skeleton, lora_rank)
        elif is_adapter:
            peft = import_peft(f"The adapter in {model}")
            trainable = replace(peft.LoraConfig.from_pretrained(local_name(model)), inference_mode=False)
            skeleton = peft.get_peft_model(skeleton, trainable)
        # As in train, a reference's weights are taken to be spread evenly.
        reference = (
            skeleton.num_parameters() * DTYPES[options.precision].itemsize // ranks if kl and not lora_rank else 0
        )
        its_task = replace(task, memory=max(1, task.memory - reference))
        anatomy = Anatomy(skeleton, its_task, options, stored_dtype(config), shipped)
        return best_layouts(anatomy, its_task, options, count, ways)

    def without_offload() -> str | None:
        """Flags for LoRA, or else for LoRA on NF4 experts, if that fits."""
        rank = lora_rank or (None if is_adapter else SUGGESTED_LORA_RANK)
        for lighter in (options, replace(options, quantize="nf4")):
            with suppress(SennitError):
                (first,) = best(rank, lighter, [Saving(), Saving(offload=("activations",))], 1)
                return f"{_flags([('lora-rank', rank), ('quantize', lighter.quantize)])} {layout_flags(first)}".strip()
        return None

    estimates = best(lora_rank, options, savings(task, optimizer, None if offload is None else options.offload), top)
    passed_on: list[tuple[str, Any]] = [("lora-rank", lora_rank), ("quantize", quantize), ("revision", revision)]
    passed_on += [("override", each) for each in override]
    passed_on += [("objective", objective)] * (objective != "sft") + [("balance", balance)] * (balance != "model")
    passed_on += [("generations", generations), ("kl", kl)] * (objective == "grpo")
    more_flags = _flags(passed_on) + " --trust-remote-code" * trust_remote_code
    described = describe(estimates, all_tokens, more_flags, generations) | {"samples": objective == "grpo"}
    described["runs_apart"] = why_apart(open_model(config, trust_remote_code=trust_remote_code))
    if offload is None and {"optimizer", "weights"} & {*estimates[0].step.options.offload}:
        described["without_offload"] = without_offload()
    print(json_format.dumps(described, indent=2) if json else as_text(described))


def _flags(values: list[tuple[str, Any]]) -> str:
    return "".join(f" --{name} {shlex.quote(str(value))}" for name, value in values if value)
