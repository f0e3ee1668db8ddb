"""Makes the usual ways of saving a model give the trained one, or an error that names `export`.

After `parallelize`, the model that a user holds has only this rank's part of the weights, and a PeftModel has lost its
adapter's layers. Left alone, `save_pretrained`, `state_dict` and `merge_and_unload` would succeed, and be wrong.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch

from sennit.engine.step import Step
from sennit.errors import ModelError

SECONDS_FOR_ALL_RANKS = 60.0
"""How long `save_pretrained` waits for the other ranks to call it too."""
HARMLESS = {"safe_serialization", "max_shard_size", "is_main_process", "save_function", "save_embedding_layers"}
"""The keywords of `save_pretrained` that an export can do without."""
ADVICE = "Call engine.export(folder), or a Trainer's save_model(folder), on every rank."
MERGING = ("merge_and_unload", "merge_adapter", "unload")


def guard_saving(step: Step, export: Callable[..., object]) -> None:
    given = step.blueprint.adoption.given
    models = {given, step.model}
    # The model that was there before peft wrapped it. It never trains: the engine has a copy of its modules.
    if (wrapped := step.blueprint.adoption.wrapped()) is not None:
        models.add(wrapped)
    if step.blueprint.adapter:
        for owner, name in itertools.product((given, given.base_model), MERGING):
            vars(owner)[name] = partial(_refuse, f"{name}()", "Call engine.export(folder, merge=True) on every rank.")

    def check_state_dict(*_: object) -> None:
        if not _is_whole_here(step):
            _refuse("state_dict()", ADVICE)

    for module in {module for model in models for module in model.modules()}:
        module.register_state_dict_pre_hook(check_state_dict)
    for model in models:
        vars(model)["__reduce_ex__"] = partial(_refuse, "A pickle or a copy of the model", ADVICE)
    for model in models - {given}:
        vars(model)["save_pretrained"] = partial(_refuse, "save_pretrained() of the model inside a PeftModel", ADVICE)
    if hasattr(given, "save_pretrained"):
        vars(given)["save_pretrained"] = partial(_save_pretrained, step, export, given.save_pretrained)


def _is_whole_here(step: Step) -> bool:
    """Whether this rank's model is still a plain one, with all of its trained values."""
    if step.blueprint.adapter:
        return False
    if step.parallel.storage.stays_gathered:
        return True  # As in DeepSpeed, whose state dict has only a rank's own experts.
    for weight in step.blueprint.weights:
        is_plain = weight.held and not (weight.gathered_shape or weight.is_paged or weight.quant_format)
        if not (is_plain and weight.region.shape == weight.shape):
            return False
    return True


def _save_pretrained(
    step: Step, export: Callable[..., object], own: Callable[..., Any], save_directory: Any, *args: Any, **keywords: Any
) -> Any:
    if _is_whole_here(step) and (step.world.size > 1 or step.blueprint.dtype == torch.float32):
        return own(save_directory, *args, **keywords)
    unknown = [name for name, value in keywords.items() if value and name not in HARMLESS]
    if args or unknown:
        _refuse(f"save_pretrained() with {' and '.join(unknown) or 'more arguments'}", ADVICE)
    if not step.world.do_all_arrive(SECONDS_FOR_ALL_RANKS):
        _refuse("save_pretrained() on only some ranks", ADVICE)
    export(save_directory, overwrite=True)
    return None


def _refuse(what: str, advice: str, *_: object, **__: object) -> NoReturn:
    raise ModelError(f"{what} would not give the trained model, whose weights the engine has laid out. {advice}")
