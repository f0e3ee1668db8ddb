"""Leaves out a layer for multi-token prediction that has experts, and makes the config say so.

transformers does not run such a layer, so its experts get no scores. It cannot stay whole either, since the config has
one number of experts for all layers. The model itself never reads it: only speculative decoding does.
"""

import re
from collections.abc import Sequence
from typing import Any

from sennit.probe.rule import Unfit

NAMED = re.compile(r"(^|[._])(mtp|nextn)([._]|$)")
LAYER = re.compile(r"(.*?\blayers\.(\d+)\.)")
COUNTS = re.compile(r"(^|_)(num|n|use)_")


def find_mtp_with_experts(unused: Sequence[str], layers: int) -> tuple[str, ...]:
    """The starts of the keys to leave out. `unused` are the keys of the tensors that the model does not load."""
    starts = {key: _start_of_mtp(key, layers) for key in unused}
    with_experts = [key for key in unused if "expert" in key]
    for key in with_experts:
        if not starts[key]:
            raise Unfit(f"its files have {key}, which the model does not load, so it cannot be cut to match")
    return tuple(sorted(set(filter(None, starts.values())))) if with_experts else ()


def turn_off_mtp(values: dict[str, Any], config: Any) -> list[str]:
    """Changes `values`, which are `config` as its file has it. Returns the keys that it has set."""
    text = values.get("text_config") or values
    # The class's default may be one layer, so a key that the file lacks is set too.
    defaults = config.get_text_config().to_dict()
    changed = set()
    for level, settings in ((values, dict(values)), (text, defaults | text)):
        for key, value in settings.items():
            if NAMED.search(key) and COUNTS.search(key) and isinstance(value, int) and value:
                level[key] = False if isinstance(value, bool) else 0
                changed.add(key)
    return sorted(changed)


def _start_of_mtp(key: str, layers: int) -> str | None:
    """Such a layer has a name of its own, or is numbered after the model's last."""
    if named := NAMED.search(key):
        return key[: named.end()]
    numbered = LAYER.match(key)
    return numbered[1] if numbered and int(numbered[2]) >= layers else None
