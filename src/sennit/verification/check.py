"""`sennit.verify`: turns a name, a config or a model into a trial, and runs it on new ranks."""

import copy
import math
import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from sennit.batching.batch import Batch, count_rows
from sennit.core.launch import run_ranks
from sennit.core.layout import Layout
from sennit.errors import DataError, ModelError, OptionError
from sennit.files.adapters import AdapterFolder
from sennit.files.opening import open_model, read_config
from sennit.files.quantization.config import format_of
from sennit.model.building.from_config import config_levels, with_overrides
from sennit.model.structure import refuse_layer_drop
from sennit.model.traits import inner_stock_models
from sennit.options import AXES, Options
from sennit.probe.shrink import seeded_model, shrink
from sennit.verification.compare import Trial, run_trial
from sennit.verification.samples import dequantized_model, ragged_batch, stock_model
from sennit.verification.verdict import Verdict

HOOKS = ("loss_fn", "token_loss_fn", "count_fn", "tp_plan", "example")


def verify(
    model: Any,
    batch: Batch | Sequence[Batch] | None = None,
    *,
    nproc: int,
    full: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> Verdict:
    """Trains for a few steps on `nproc` new ranks, beside the unmodified model in one process, and compares the two.

    `model` is a module of your own, which needs a `batch`. Or it is a Hub name, a folder or a config, which is shrunk
    unless `full` is set. `options` are those of `parallelize`. The check runs without dropout: in fp32, then in
    `precision`.
    """
    hooks = {name: options.pop(name) for name in HOOKS if name in options}
    settings = Options.from_keywords({"clip": 1.0} | options)
    layout = Layout.of(nproc, settings)
    batches = [batch] if isinstance(batch, Mapping) else list(batch or ())
    if not all(map(count_rows, batches)):
        raise DataError("A batch has no rows, so there is nothing to compare.")
    if isinstance(model, nn.Module):
        what = type(model).__name__
        make_model = _copying(model, hooks)
        make_unmodified = make_model
        if not batches:
            raise DataError("A model of your own needs a batch to be checked on: verify(model, batch, nproc=...).")
    else:
        hub: dict[str, Any] = {"revision": revision} if revision else {}
        if adapter := AdapterFolder.at(model):
            if full:
                raise OptionError(f"{model} is an adapter. For full=True, give its base model, {adapter.base}.")
            model = adapter.base
            hub = adapter.hub(hub)
        is_config = isinstance(model, transformers.PreTrainedConfig)
        config = model if is_config else read_config(os.fspath(model), trust_remote_code, hub)
        is_packed = format_of(config.to_dict(), config.name_or_path or "The model") is not None
        config = with_overrides(config, dict(overrides or {}))
        if full and is_packed and settings.quantize:
            raise OptionError(f"{model} ships quantized. Verify it without quantize, or without full.")
        if full and is_config:
            raise OptionError("full=True needs weights. Pass the model's Hub name or folder, and not its config.")
        if full:
            hub["trust_remote_code"] = trust_remote_code
            what = f"{model}, with its real weights"
            make_model = partial(open_model, model, config=config, **hub)
            make_unmodified = partial(dequantized_model if is_packed else stock_model, os.fspath(model), config, hub)
        else:
            layers = sum(settings.cut or [settings.stages])
            config = shrink(config, ep=layout.ep, tp=layout.tp, layers=layers, trust_remote_code=trust_remote_code)
            text = config.get_text_config()
            what = f"{config.model_type}, shrunk to {text.num_hidden_layers} layers of width {text.hidden_size}"
            make_model = make_unmodified = partial(seeded_model, config, trust_remote_code)
        rows = 2 * layout.dp * (settings.micro_batch or settings.rows_together) + settings.rows_together
        batches = batches or [ragged_batch(rows, 11, config.get_text_config().vocab_size)]
    if settings.qat:
        raise OptionError(
            "verify cannot check qat, whose rounding may turn a difference in the last bit into a whole step of the "
            "format. Verify the same layout without qat."
        )
    # The checks turn all randomness off, and so would not meet this refusal.
    levels = config_levels(config).values() if not isinstance(model, nn.Module) else model.modules()
    for level in levels if nproc > 1 else ():
        if getattr(level, "training", True):
            refuse_layer_drop(vars(level), type(level).__name__)
    degrees = ", ".join(f"{name}={getattr(settings, name)}" for name in ("ep", "tp", "pp", "zero"))
    degrees += f", cp={settings.cp}" * (settings.cp > 1)
    trial = Trial(f"{what}, on {nproc} ranks with {degrees}", make_model, make_unmodified, batches, settings, hooks)
    return _run_checks(trial, nproc, torch.cuda.device_count() if torch.cuda.is_available() else 0)


def _run_checks(trial: Trial, nproc: int, gpus: int) -> Verdict:
    """Stops at the first check that fails."""
    whole = Verdict(trial.subject, ())
    options = trial.options
    places = [("", nproc, options, False)]
    if 0 < gpus < nproc:
        ep = math.gcd(options.ep, gpus)
        tp = math.gcd(options.tp, gpus)
        smaller = replace(options, ep=ep, tp=tp, pp=1, cp=1, cut=None, order=AXES)
        places = [("", nproc, replace(options, kernels="torch"), True), ("GPU ", gpus, smaller, False)]
        note = f"{nproc} ranks need a GPU each, and this machine has {gpus}. So the layout is checked on the CPU, "
        whole = replace(whole, notes=(note + "and a smaller one on CUDA.",))
    for prefix, ranks, options, on_cpu in places:
        exact = replace(options, precision="fp32", kernels="torch")
        # With one row in a pass, gradients add up over several, as they do in a real run.
        rounded = (
            []
            if options.precision == "fp32"
            else [replace(options, micro_batch=options.micro_batch or options.rows_together)]
        )
        for settings in (exact, *rounded):
            part = run_ranks(run_trial, ranks, replace(trial, options=settings), preload=(__name__,), on_cpu=on_cpu)[0]
            rows = (*whole.rows, *(replace(row, quantity=prefix + row.quantity) for row in part.rows))
            notes = tuple(dict.fromkeys(whole.notes + part.notes))
            whole = replace(part, rows=rows, notes=notes, checks=whole.checks + part.checks)
            if not whole:
                return whole
    return whole


def _copying(model: nn.Module, hooks: Mapping[str, Any]) -> partial[nn.Module]:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ModelError("This model has no weights yet. Pass its Hub name or folder to verify, or a loaded model.")
    try:
        pickle.dumps((type(model), hooks))
    except (pickle.PicklingError, AttributeError) as error:
        raise ModelError(
            f"The ranks cannot be given the model or its functions ({error}). Define them at the top of a module."
        ) from None
    return partial(_fp32_copy, model)


def _fp32_copy(model: nn.Module) -> nn.Module:
    # transformers gives router logits only from classes that this process has built, and unpickling builds none.
    for stock in filter(lambda each: each._can_record_outputs, inner_stock_models(model)):
        with torch.device("meta"), suppress(TypeError):
            type(stock)(copy.deepcopy(stock.config))
    return copy.deepcopy(model).to("cpu", torch.float32)
