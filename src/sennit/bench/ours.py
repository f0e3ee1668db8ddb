"""Sennit's part of a benchmark, on each rank."""

from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch

from sennit.bench.fitting import check_fit
from sennit.bench.job import WARM_UP_STEPS, Batch, adamw, config_of, join, random_batch, summarise, time_steps
from sennit.bench.result import Result
from sennit.bench.settings import BenchSettings
from sennit.core.layout import Layout
from sennit.core.phases import WAIT
from sennit.engine import parallelize
from sennit.files.opening import open_model
from sennit.model.building.from_config import stored_dtype
from sennit.model.building.origin import find_origins
from sennit.model.lora import add_lora
from sennit.options import Options
from sennit.plan.flops import FlopCounter
from sennit.train.model import require_trainable
from sennit.train.settings import TrainOptions


class _RandomFiles:
    """The seed's values, in the type that the model's files have. A frozen weight's memory depends on that type."""

    def __init__(self, model: torch.nn.Module, origin: Any) -> None:
        self._names = {name for name, _ in model.named_parameters()}
        self._dtype = origin.usual_dtype
        self.read = origin.source(next(iter(self._names))).read

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def quant_format(self, name: str) -> None:
        """They are plain."""

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype


def open_with_random_weights(settings: BenchSettings) -> Any:
    model = open_model(
        config_of(settings),
        trust_remote_code=settings.trust_remote_code,
        attn_implementation=settings.attn_implementation,
    )
    require_trainable(model, settings.model, settings.seq_len)
    origin, _ = find_origins(model)[model]
    origin.files = _RandomFiles(model, origin)
    return model


def measure_sennit(settings: BenchSettings, asked: TrainOptions) -> Result:
    world = join()
    options = Options(**asked.keywords(world.device.type))
    with world.together():
        config = config_of(settings)
        model = open_with_random_weights(settings)
        name = type(model).__name__
        parameters = sum(parameter.numel() for parameter in model.parameters())
        vocabulary = model.get_input_embeddings().weight.shape[0]
        model = add_lora(model, settings.lora_rank) if settings.lora_rank else model
        stock_plan = check_fit(model, stored_dtype(config), settings, options, world) if world.rank == 0 else None
    stock_micro_batch, stock_note = world.gather_objects(stock_plan)[0]

    counter = FlopCounter(model)
    reports = []
    waits = []
    engine = parallelize(model, adamw(model), **asdict(options))

    def step(batch: Batch) -> None:
        reports.append(engine.step(batch))
        waits.append(engine.seconds[WAIT])

    seconds = time_steps(step, settings, vocabulary)
    # Every batch has the same shape, and no padding.
    batch = random_batch(settings, vocabulary, 0)
    flops = fmean(counter.count(batch, each.tokens, each.tokens_per_expert) for each in reports[WARM_UP_STEPS:])
    layout = Layout.of(world.size, options)
    axes = ("dp", "tp", "pp", *["cp"] * (layout.cp > 1), "ep")
    return Result(
        model=name,
        layers=config.get_text_config().num_hidden_layers,
        parameters=parameters,
        ranks=world.size,
        device=world.device.type,
        layout={axis: layout.size(axis) for axis in axes} | {"zero": options.zero},
        precision=options.precision,
        batch=settings.batch,
        seq_len=settings.seq_len,
        flops_per_step=flops,
        sennit=summarise(world, settings, flops, seconds, waits[WARM_UP_STEPS:]),
        stock_micro_batch=stock_micro_batch,
        stock_note=stock_note,
    )
