"""A whole training step in Sennit and in each peer: forward, backward, clipping and fused AdamW."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from results import PADDING_FREE, SENNIT
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig
from workloads import DTYPES, LORA_RANK, RANKS, ROWS, Batch, Job, count_labels, without_empty_columns

import sennit
from sennit.model.lora import add_lora

Step = Callable[[Batch], tuple[float, float | None]]
"""Takes the whole batch. Returns a number whose mean over the ranks is its loss, and the gradient's norm if known."""
CLIP, RATE = 1.0, 1e-5


class Case(NamedTuple):
    job: Job
    folder: Path
    precision: str


def adamw(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=RATE, fused=True)


def trainable(model: Any) -> list[torch.Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def own_rows(batch: Batch) -> dict[str, Any]:
    """The peers average the ranks' gradients. With this divisor that gives the mean over the whole batch's labels."""
    rows = without_empty_columns({key: rows.chunk(RANKS)[dist.get_rank()] for key, rows in batch.items()})
    return rows | {"num_items_in_batch": count_labels(batch) / RANKS, "use_cache": False}


def own_rows_in_one(batch: Batch) -> dict[str, Any]:
    """Without padding, end to end. transformers keeps them apart where the positions restart."""
    rows = own_rows(batch)
    is_real = rows.pop("attention_mask").bool()
    rows["position_ids"] = is_real.cumsum(dim=1) - 1
    return rows | {key: rows[key][is_real][None] for key in ("input_ids", "labels", "position_ids")}


def load(case: Case, **keywords: Any) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(case.folder, dtype=DTYPES[case.precision], **keywords)
    if case.job.recompute:
        model.activation_checkpointing_enable()
    # `add_lora` only tells peft which weights to adapt.
    return (add_lora(model, LORA_RANK) if case.job.lora else model).train()


def with_sennit(case: Case) -> Step:
    model = sennit.open_model(case.folder)
    model = add_lora(model, LORA_RANK) if case.job.lora else model
    options = {"ep": RANKS, "clip": CLIP, "precision": case.precision, "recompute": case.job.recompute}
    engine = sennit.parallelize(model, adamw(trainable(model)), **options)

    def step(batch: Batch) -> tuple[float, float | None]:
        report = engine.step(batch)
        return report.loss, report.grad_norm

    return step


def with_ddp(case: Case, experts: str, collate: Callable[[Batch], dict[str, Any]] = own_rows) -> Step:
    """In bf16 the weights and the optimizer are bf16 too, which is less work than the others do."""
    model = load(case, experts_implementation=experts)
    parameters = trainable(model)
    wrapped, optimizer = DistributedDataParallel(model, gradient_as_bucket_view=True), adamw(parameters)

    def step(batch: Batch) -> tuple[float, float]:
        loss = wrapped(**collate(batch)).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), norm.item()

    return step


def with_padding_free_ddp(case: Case, experts: str) -> Step:
    return with_ddp(case, experts, own_rows_in_one)


SHARDINGS = {
    "FSDP": {"fsdp_size": RANKS},
    "TP": {"tp_size": RANKS},
    "TP with all-reduce": {"tp_size": RANKS, "ep_implementation": "all_reduce"},
}


def with_transformers(case: Case, layout: str) -> Step:
    config = DistributedConfig(ep_size=RANKS, **SHARDINGS[layout])
    model = load(case, experts_implementation="grouped_mm", distributed_config=config)
    # Neither fused AdamW nor PyTorch's clipping takes tensors of several meshes in one call.
    groups: dict[Any, list[torch.Tensor]] = {}
    for parameter in model.parameters():
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = adamw([{"params": group} for group in groups.values()])

    def step(batch: Batch) -> tuple[float, float]:
        loss = model(**own_rows(batch) if layout == "FSDP" else batch | {"use_cache": False}).loss
        loss.backward()
        norms = [torch.nn.utils.get_total_norm([each.grad for each in group]) for group in groups.values()]
        norm = torch.stack([each.full_tensor() if isinstance(each, DTensor) else each for each in norms]).norm()
        local = [each.grad.to_local() if isinstance(each, DTensor) else each.grad for each in model.parameters()]
        torch._foreach_mul_(local, (CLIP / (norm + 1e-6)).clamp(max=1).item())
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), norm.item()

    return step


def with_deepspeed(case: Case, experts: str, layout: str) -> Step:
    # Its launcher sets this. DeepSpeed may sum through shared memory if all ranks are local, which would skip the link.
    os.environ["LOCAL_SIZE"] = str(1 if case.job.slow_link else RANKS)

    import deepspeed
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_groups

    def optimizer(parameters: Any) -> torch.optim.Optimizer:
        return adamw(split_groups({"params": list(parameters), "name": "all"}))

    model = load(case)
    config = {
        "train_batch_size": ROWS,
        "gradient_clipping": CLIP,
        "bf16": {"enabled": case.precision == "bf16"},
        # The default bucket is 2 GB, many times the model.
        "zero_optimization": {"stage": int(layout.removeprefix("ZeRO ")), "reduce_bucket_size": 2**24},
        "zero_allow_untested_optimizer": True,
        "steps_per_print": 10**9,
        "expert_parallel": {
            "enabled": True,
            "autoep_size": RANKS,
            "preset_model": model.config.model_type,
            "use_grouped_mm": experts == "grouped",
        },
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(batch: Batch) -> tuple[float, float | None]:
        loss = engine(**own_rows(batch)).loss
        engine.backward(loss)
        engine.step()
        norm = engine.get_global_grad_norm()
        return loss.item(), None if norm is None else float(norm)

    return step


class Contender(NamedTuple):
    make: Callable[..., Step]
    choices: dict[str, tuple[str, ...]]
    """The values to try for each keyword of `make`."""


def contenders_of(job: Job) -> dict[str, Contender]:
    experts = {"experts": ("grouped_mm", "eager")}
    contenders = {SENNIT: Contender(with_sennit, {}), "DDP": Contender(with_ddp, experts)}
    if not job.lora:
        stages = {"experts": ("grouped", "looped"), "layout": ("ZeRO 0", "ZeRO 1", "ZeRO 2")}
        contenders["transformers EP"] = Contender(with_transformers, {"layout": tuple(SHARDINGS)})
        contenders["DeepSpeed AutoEP"] = Contender(with_deepspeed, stages)
    if job.padded:
        contenders[PADDING_FREE] = Contender(with_padding_free_ddp, experts)
    return contenders
