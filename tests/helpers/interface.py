"""Describes the public interface as lines of text, so that two versions of Sennit can be compared.

Run as a script, with a release on PYTHONPATH, it prints that release's fixture.
"""

import dataclasses
import enum
import importlib
import inspect
from typing import Literal, get_args, get_origin

import torch

from sennit.cli import app
from sennit.compat.deepspeed.engine import DeepSpeedEngine
from sennit.moe import MoE
from sennit.moe.routers import RouterOptions
from sennit.options import Options

DEEPSPEED = "sennit.compat.deepspeed"
GATES = ["top1gating", "top2gating", "topkgating"]
# None stands for the module's `__all__`.
MODULES = {
    "sennit": None,
    "sennit.moe": None,
    "sennit.tensor": None,
    DEEPSPEED: None,
    f"{DEEPSPEED}.utils": ["safe_get_full_grad"],
    f"{DEEPSPEED}.moe.layer": ["MoE"],
    f"{DEEPSPEED}.moe.sharded_moe": GATES,
    f"{DEEPSPEED}.moe.utils": ["is_moe_param", "split_params_into_different_moe_groups_for_optimizer"],
}
# Users get these from a function, and never call the class.
NOT_CONSTRUCTED = ("Engine", "DeepSpeedEngine", "Verdict")


def describe():
    """`{name: what it promises}`. Each argument, field and flag has its own entry, so an addition changes none."""
    entries = {}
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        for name in names or module.__all__:
            entries.update(_value(f"{path}.{name}", getattr(module, name)))
    # What is reached through `**keywords` or a result has no public path, so it goes under the call's name.
    for field in dataclasses.fields(Options):
        entries.update(_option(f"sennit.parallelize(**{field.name})", f"= {field.default!r}", field.type))
    for field in dataclasses.fields(RouterOptions):
        entries.update(_option(f"sennit.moe.MoE(**{field.name})", f"= {field.default!r}", field.type))
    entries.update(_arguments("sennit.moe.MoE.forward -> result", MoE.forward.__annotations__["return"]))
    entries.update(_value(f"{DEEPSPEED}.initialize -> engine", DeepSpeedEngine))
    for command in (name for name in app if not name.startswith("-")):
        entries.update(_command(command))
    return entries


def _value(name, value):
    if inspect.isclass(value):
        yield from _class(name, value)
    elif callable(value):
        yield name, "callable"
        yield from _arguments(name, value)
    else:
        yield name, "attribute"


def _class(name, kind):
    yield name, "class"
    if issubclass(kind, Exception):
        yield from ((f"{name} is a {base.__name__}", "yes") for base in kind.__mro__[1:-3])
        return
    if kind.__name__ not in NOT_CONSTRUCTED:
        yield from _arguments(name, kind)
    members = {field.name: None for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    for base in (base for base in reversed(kind.__mro__) if base.__module__.startswith("sennit")):
        members.update(vars(base))
    for member, value in members.items():
        if not member.startswith("_") or member in ("__call__", "__bool__"):
            is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
            yield from _value(f"{name}.{member}", getattr(kind, member) if is_method else None)


def _arguments(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind is each.VAR_POSITIONAL else '**'})", "taken"
            continue
        kind = {each.KEYWORD_ONLY: "keyword", each.POSITIONAL_ONLY: f"only at {place}"}.get(each.kind, f"at {place}")
        default = "required" if each.default is each.empty else f"= {_show(each.default)}"
        yield f"{name}({each.name})", f"{kind}, {default}"


def _command(command):
    for argument in app[command].assemble_argument_collection(default_parameter=app.default_parameter):
        if argument.children or not argument.parse:
            continue
        field = argument.field_info
        default = "required" if field.default is field.empty else f"= {_show(field.default)}"
        place = "" if argument.index is None else f"at {argument.index}, "
        for flag in argument.names:
            yield from _option(f"sennit {command} {flag}", place + default, argument.hint)


def _option(name, promise, hint):
    yield name, promise
    yield from ((f"{name} takes {choice!r}", "yes") for choice in _choices(hint))


def _choices(hint):
    if get_origin(hint) is Literal:
        return get_args(hint)
    return [choice for inner in get_args(hint) for choice in _choices(inner)]


def _show(default):
    is_plain = default is None or isinstance(default, str | int | float | tuple | list | torch.dtype | enum.Enum)
    return repr(default) if is_plain else getattr(default, "__name__", str(default))


if __name__ == "__main__":
    print(*(f"{name}: {promise}" for name, promise in describe().items()), sep="\n")
