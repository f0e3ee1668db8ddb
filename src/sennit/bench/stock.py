"""Stock transformers on the same job, on each rank: under DDP, or alone if there is one rank."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from sennit.bench.job import Batch, adamw, config_of, join, summarise, time_steps
from sennit.bench.result import Measurement, Result
from sennit.bench.settings import BenchSettings
from sennit.core.weights import DTYPES
from sennit.model.building.from_config import build_model
from sennit.model.lora import add_lora
from sennit.train.settings import TrainOptions


def measure_stock(settings: BenchSettings, options: TrainOptions, ours: Result) -> Measurement:
    world = join()
    with world.together():
        config = config_of(settings)
        keywords = {"dtype": DTYPES[ours.precision], "attn_implementation": settings.attn_implementation}
        model = build_model(config, settings.trust_remote_code, keywords, str(world.device)).train()
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if options.recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = add_lora(model, settings.lora_rank) if settings.lora_rank else model
    optimizer = adamw(model)
    wrapped: Any = model
    if world.size > 1:
        # A tower for images or sound gets no gradient from text.
        has_towers = config.get_text_config() is not config
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=has_towers)

    def step(batch: Batch) -> float:
        rows = batch["input_ids"].tensor_split(world.size)[world.rank].to(world.device)
        micro_batches = rows.split(ours.stock_micro_batch)
        for ids in micro_batches:
            with wrapped.no_sync() if world.size > 1 and ids is not micro_batches[-1] else nullcontext():
                loss = wrapped(input_ids=ids, labels=ids, use_cache=False).loss
                (loss * len(ids) / len(rows)).backward()
        if options.clip is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), options.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return summarise(world, settings, ours.flops_per_step, time_steps(step, settings, vocabulary), None)
