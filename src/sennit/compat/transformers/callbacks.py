"""Runs callbacks that were written for one process, or for ranks that each have the whole model.

A request that one rank's callback makes holds for all, or the others would wait for that rank. What a callback does to
the model's parameters is watched, since it sees only this rank's part of them, and none of their gradients.
"""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import TrainerCallback

from sennit.core.weights import Weight
from sennit.engine.rank_state import RankState
from sennit.errors import OptionError, SennitError

REQUESTS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
WITH_GRADIENTS = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")
IN_THE_LOOP = (
    *("on_train_begin", "on_epoch_begin", "on_step_begin", *WITH_GRADIENTS, "on_step_end"),
    *("on_evaluate", "on_save", "on_epoch_end", "on_train_end"),
)
"""The events that all ranks have together. A script may call `log` on one rank alone."""
ABOUT_GRADIENTS = (
    "The engine keeps them in shards. To keep a weight from learning, set its requires_grad. To read them, use the "
    "logged grad_norm, or trainer.engine.full_gradients()."
)


class CallbackGuard:
    """Stands around the callback handler's `call_event`."""

    def __init__(self, call_event: Callable[..., Any], state: Callable[[], RankState | None]) -> None:
        self._call_event = call_event
        self._state = state
        self._is_in_event = False
        self.is_logging_together = False

    def __call__(self, event: str, args: Any, state: Any, control: Any, **details: Any) -> Any:
        rank_state = self._state()
        is_together = event in IN_THE_LOOP or (event == "on_log" and self.is_logging_together)
        # An event inside another comes from a callback, which may run on only some ranks.
        if rank_state is None or self._is_in_event or not is_together:
            return self._call_event(event, args, state, control, **details)
        watch = _ParameterWatch(rank_state, has_gradients=event in WITH_GRADIENTS)
        failure = None
        self._is_in_event = True
        try:
            with watch:
                control = self._call_event(event, args, state, control, **details)
        except SennitError as error:
            failure = error
        finally:
            self._is_in_event = False

        world = rank_state.world
        votes = [failure is not None, bool(watch.trains), *(bool(getattr(control, name)) for name in REQUESTS)]
        has_failed, has_frozen, *requests = world.control.all_reduce(torch.tensor(votes).int()).bool().tolist()
        if has_failed:
            raise next(error for error in world.gather_objects(failure) if error is not None)
        if has_frozen:
            trains = world.gather_dicts(watch.trains)
            for weight in rank_state.weights:
                if weight.name in trains:
                    (rank_state.paused.discard if trains[weight.name] else rank_state.paused.add)(weight)
        vars(control).update(zip(REQUESTS, requests, strict=True))
        return control


class _ParameterWatch(TorchFunctionMode):
    """Turns freezing into a pause of that weight's updates, and refuses what would otherwise be lost in silence."""

    def __init__(self, state: RankState, has_gradients: bool) -> None:
        super().__init__()
        self._state = state
        self._has_gradients = has_gradients
        self._views: dict[int, tuple[Tensor, Weight]] = {}
        """What a callback has taken of a parameter, such as its `data` or a row."""
        self.trains: dict[str, bool] = {}
        """What it has set `requires_grad` to, by the weight's name."""

    @cached_property
    def _weights(self) -> dict[int, Weight]:
        return {id(weight.installed): weight for weight in self._state.weights if weight.slots}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        weight = self._weight_of(args[0] if args else kwargs.get("tensor"))
        if weight is None or _is_called_by_sennit():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        attribute = getattr(getattr(func, "__self__", None), "__name__", "") if name in ("__get__", "__set__") else ""
        is_parameter = bool(args) and isinstance(args[0], nn.Parameter)
        if is_parameter and attribute == "requires_grad" and name == "__get__":
            return self.trains.get(weight.name, weight.trainable and weight not in self._state.paused)
        if is_parameter and (attribute == "requires_grad" or name == "requires_grad_"):
            self._set_trains(weight, bool(args[1] if len(args) > 1 else kwargs.get("requires_grad", True)))
            return args[0] if name == "requires_grad_" else None
        if attribute == "grad" and self._has_gradients:
            raise OptionError(
                f"A callback uses the gradient of {weight.name}, which it cannot reach. {ABOUT_GRADIENTS}"
            )
        if _writes(name, attribute):
            raise OptionError(
                f"A callback changes {weight.name}, of which it has only this rank's part, and maybe only a rounded "
                "copy. Change the weights before training starts."
            )
        result = func(*args, **kwargs)
        if attribute in ("data", "T", "mT") or name in ("detach", "__getitem__", "view", "to_local"):
            self._views[id(result)] = result, weight
        return result

    def _weight_of(self, tensor: Any) -> Weight | None:
        if id(tensor) in self._views:
            return self._views[id(tensor)][1]
        return self._weights.get(id(tensor)) if isinstance(tensor, nn.Parameter) else None

    def _set_trains(self, weight: Weight, trains: bool) -> None:
        if trains and not weight.trainable:
            raise OptionError(
                f"A callback unfreezes {weight.name}, which was frozen when training started, and so is in no "
                "optimizer. Leave it trainable, and freeze it in on_train_begin."
            )
        self.trains[weight.name] = trains


def _writes(name: str, attribute: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__")
    is_assignment = name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
    return in_place or is_assignment or (name == "__set__" and attribute == "data")


def _is_called_by_sennit() -> bool:
    """As when a callback evaluates, saves or generates."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not CallbackGuard.__call__.__code__:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("sennit.") and module != __name__:
            return True
        frame = frame.f_back
    return False


class SaveOnSigterm(TrainerCallback):
    """For `enable_jit_checkpoint`. transformers' own callback saves at once, and on whichever rank has the signal.

    A save is a collective here, so this asks for one at the end of the step, and that request holds for all ranks.
    """

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stock.jit_manager.is_checkpoint_requested:
            self._stock.jit_manager.is_checkpoint_requested = False
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False

    def on_train_end(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        self._stock.on_train_end(args, state, control, **details)
