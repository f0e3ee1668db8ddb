"""A whole training step in Sennit and in each peer: forward, backward, clipping and fused AdamW."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig
from workloads import DTYPES, RANKS, ROWS

import sennit

Step = Callable[[torch.Tensor], float]
"""Takes the whole batch's token ids. Returns the loss of this rank's rows, or of all."""
CLIP, RATE = 1.0, 1e-5


def adamw(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=RATE, fused=True)


def own_rows(ids: torch.Tensor) -> dict[str, Any]:
    rows = ids.chunk(RANKS)[dist.get_rank()]
    return {"input_ids": rows, "labels": rows, "use_cache": False}


def load(folder: Path, **keywords: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **keywords).train()


def with_sennit(folder: Path, precision: str) -> Step:
    model = sennit.open_model(folder)
    engine = sennit.parallelize(model, adamw(model.parameters()), ep=RANKS, clip=CLIP, precision=precision)
    return lambda ids: engine.step({"input_ids": ids, "labels": ids}).loss


def with_ddp(folder: Path, precision: str, experts: str) -> Step:
    """In bf16 the weights and the optimizer are bf16 too, which is less work than the others do."""
    model = load(folder, experts_implementation=experts, dtype=DTYPES[precision])
    wrapped, optimizer = DistributedDataParallel(model, gradient_as_bucket_view=True), adamw(model.parameters())

    def step(ids: torch.Tensor) -> float:
        loss = wrapped(**own_rows(ids)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def with_transformers(folder: Path, precision: str, sharding: dict[str, Any]) -> Step:
    layout = DistributedConfig(ep_size=RANKS, **sharding)
    model = load(folder, experts_implementation="grouped_mm", dtype=DTYPES[precision], distributed_config=layout)
    # Neither fused AdamW nor PyTorch's clipping takes tensors of several meshes in one call.
    groups: dict[Any, list[torch.Tensor]] = {}
    for parameter in model.parameters():
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = adamw([{"params": group} for group in groups.values()])

    def step(ids: torch.Tensor) -> float:
        loss = model(**own_rows(ids) if "fsdp_size" in sharding else {"input_ids": ids, "labels": ids}).loss
        loss.backward()
        norms = [torch.nn.utils.get_total_norm([each.grad for each in group]) for group in groups.values()]
        norm = torch.stack([each.full_tensor() if isinstance(each, DTensor) else each for each in norms]).norm()
        local = [each.grad.to_local() if isinstance(each, DTensor) else each.grad for each in model.parameters()]
        torch._foreach_mul_(local, (CLIP / (norm + 1e-6)).clamp(max=1).item())
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def with_deepspeed(folder: Path, precision: str, stage: int, **expert_parallel: Any) -> Step:
    import deepspeed
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_groups

    def optimizer(parameters: Any) -> torch.optim.Optimizer:
        return adamw(split_groups({"params": list(parameters), "name": "all"}))

    # Its launcher sets this, and with it DeepSpeed sums through shared memory.
    os.environ["LOCAL_SIZE"] = str(RANKS)
    model = load(folder, dtype=DTYPES[precision])
    config = {
        "train_batch_size": ROWS,
        "gradient_clipping": CLIP,
        "bf16": {"enabled": precision == "bf16"},
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "steps_per_print": 10**9,
        "expert_parallel": {"enabled": True, "autoep_size": RANKS, "preset_model": model.config.model_type}
        | expert_parallel,
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(ids: torch.Tensor) -> float:
        loss = engine(**own_rows(ids)).loss
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step


SETTINGS: dict[str, dict[str, Callable[[Path, str], Step]]] = {
    "Sennit": {"defaults": with_sennit},
    "DDP": {kind: partial(with_ddp, experts=kind) for kind in ("grouped_mm", "eager")},
    "transformers EP": {
        "FSDP": partial(with_transformers, sharding={"fsdp_size": RANKS}),
        "TP": partial(with_transformers, sharding={"tp_size": RANKS}),
        "TP, all-reduce": partial(with_transformers, sharding={"tp_size": RANKS, "ep_implementation": "all_reduce"}),
    },
    "DeepSpeed AutoEP": {
        f"ZeRO {stage}, {'grouped' if grouped else 'looped'}": partial(
            with_deepspeed, stage=stage, use_grouped_mm=grouped
        )
        for stage in (0, 1, 2)
        for grouped in (True, False)
    },
}
"""Each contender's settings. The benchmark tries them all, and keeps the fastest."""
