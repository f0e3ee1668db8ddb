"""Finds the linear layers that may be split together, from a plan or from a model's structure."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from sennit.errors import OptionError
from sennit.model.linear import is_linear, widths
from sennit.model.structure import is_within, joined

STYLES = ("colwise", "rowwise")
# Where a plan gathers, for a norm over all heads or a fused layer, Sennit has a cheaper way and stays split.
CONFIG_STYLES = {
    "colwise": "colwise",
    "colwise_gather_output": "colwise",
    "packed_colwise": "colwise",
    "rowwise": "rowwise",
    "rowwise_split_input": "rowwise",
}
ROW_NAME = re.compile(
    r"(o|out|c|down|output)(_proj|_linear|_lin)?|dense(_4h_to_h)?|proj|wo|fc_out|.*(w|fc|lin|linear)_?2"
)
LATENT_NAME = re.compile(r".*_a(_.*)?")


@dataclass(frozen=True)
class Pairing:
    """Column-parallel linear layers, and the row-parallel one that they feed. By path."""

    columns: tuple[str, ...]
    row: str

    @property
    def linears(self) -> tuple[str, ...]:
        return (*self.columns, self.row)

    @property
    def root(self) -> str:
        """The smallest module that holds them all."""
        return _common_parent(self.linears)

    @property
    def entry(self) -> str:
        """The smallest module that holds the columns."""
        return _common_parent(self.columns)

    def inside(self, path: str) -> str:
        return path.removeprefix(self.root).lstrip(".")


def pair_by_plan(model: nn.Module, plan: Mapping[str, str]) -> list[Pairing]:
    """Gives each rowwise layer the nearest colwise ones. Entries that fit nothing are left out."""
    linears = [path for path, module in model.named_modules() if is_linear(module)]
    styles = {path: style for path in linears for pattern, style in plan.items() if _matches(pattern, path)}
    free = [path for path, style in styles.items() if style == "colwise"]
    rows = [path for path, style in styles.items() if style == "rowwise"]
    pairings = []
    for place, row in enumerate(rows):
        if not free:
            break
        root = max((_common_parent((column, row)) for column in free), key=len)
        columns = [column for column in free if is_within(column, root)]
        if any(is_within(later, root) for later in rows[place + 1 :]):
            columns = [column for column in columns if linears.index(column) < linears.index(row)]
        if columns:
            pairings.append(Pairing(tuple(columns), row))
            free = [column for column in free if column not in columns]
    return pairings


def pair_by_user_plan(model: nn.Module, plan: Mapping[str, str]) -> list[Pairing]:
    """As `pair_by_plan`, but every entry must count."""
    example = "{'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}"
    if not isinstance(plan, Mapping) or not all(isinstance(pattern, str) for pattern in plan):
        raise OptionError(f"tp_plan={plan!r} does not map module names to styles. Pass one like {example}.")
    named: dict[str, nn.Module] = {}
    for pattern, style in plan.items():
        if style not in STYLES:
            raise OptionError(f"tp_plan gives {pattern!r} the style {style!r}. Use 'colwise' or 'rowwise'.")
        found = {path: module for path, module in model.named_modules() if _matches(pattern, path)}
        if not found:
            raise OptionError(f"tp_plan names {pattern!r}, which matches no module. Use names from named_modules().")
        named |= found
    pairings = pair_by_plan(model, plan)
    paired = {path for pairing in pairings for path in pairing.linears}
    for path, module in named.items():
        if not is_linear(module):
            raise OptionError(f"tp_plan names {path}, a {type(module).__name__}. Name only plain nn.Linear layers.")
        if path not in paired:
            raise OptionError(
                f"tp_plan leaves {path} without a partner: colwise layers must feed a rowwise one, as in {example}."
            )
    return pairings


def pair_by_structure(model: nn.Module) -> Iterator[Pairing]:
    """What looks like attention or an MLP, in a list of layers."""
    for path, module in model.named_modules():
        if not re.search(r"(^|\.)\d+(\.|$)", path) or re.search(r"experts\.\w*\d", path):
            continue
        own = _linears_of(module)
        rows = [name for name in own if ROW_NAME.fullmatch(name)]
        if rows and any(widths(own[name])[0] == widths(own[rows[-1]])[1] for name in own if name != rows[-1]):
            columns = [name for name in own if name != rows[-1] and not LATENT_NAME.fullmatch(name)]
            if columns:
                yield Pairing(tuple(joined(path, name) for name in columns), joined(path, rows[-1]))
        # BERT and its kin keep the second layer in a module of its own, with the residual and the norm.
        for (name, first), (next_name, second) in itertools.pairwise(module.named_children()):
            if next_name == "output" and list(_linears_of(second)) == ["dense"] and _linears_of(first):
                columns = [joined(path, name, column) for column in _linears_of(first)]
                yield Pairing(tuple(columns), joined(path, "output.dense"))


def _linears_of(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if is_linear(child)}


def _matches(pattern: str, path: str) -> bool:
    return re.fullmatch(re.escape(pattern).replace(r"\*", "[^.]*"), path) is not None


def _common_parent(paths: tuple[str, ...]) -> str:
    return ".".join(os.path.commonprefix([path.split(".")[:-1] for path in paths]))


def configured_plan(model: nn.Module) -> dict[str, str]:
    """The linear layers in the plans of all stock models within `model`, by pattern, as "colwise" or "rowwise"."""
    plan = {}
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and module.base_model is module:
            for pattern, style in (module.config.base_model_tp_plan or {}).items():
                if style in CONFIG_STYLES:
                    plan[f"{path}.{pattern}".lstrip(".")] = CONFIG_STYLES[style]
    return plan
