"""Gives each row of a batch its own images, so that the batch can be cut.

A processor lists the images of all rows end to end, and Qwen's even lists their patches so. Only the image tokens in
`input_ids` say which belong to which row.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sennit.errors import DataError
from sennit.model import traits
from sennit.model.structure import find_experts
from sennit.model.towers import find_towers

BY_ROW = "images by row"
OF_IMAGES = re.compile(r"pixel_(?!values_videos)|image_")
ADVICE = "Make the batch with the model's processor, and cut no row through an image."


class Images:
    def __init__(self, model: nn.Module, ranks: int) -> None:
        towers = find_towers(model) if traits.stock_model(model) else {}
        self._config: Any = model.config if towers else None
        self._token = getattr(self._config, "image_token_id", None)
        self._has_axes = any(hasattr(module, "get_rope_index") for module in model.modules())
        """Whether a token has a position in time, height and width."""
        self._needs_types = self._has_axes and "mm_token_type_ids" in inspect.signature(model.forward).parameters
        self._has_shared_experts = ranks > 1 and any(map(find_experts, towers.values()))

    def by_row(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """The batch with an entry for each row in every part. `with_images_joined` undoes that for rows of it."""
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if self._token is None or not isinstance(ids, Tensor) or ids.ndim != 2:
            return batch
        rest = {key: value for key, value in batch.items() if not OF_IMAGES.match(key)}
        given = {key: value for key, value in batch.items() if key not in rest and value is not None}
        parts: dict[str, Any] = {}
        if given.keys() >= {"pixel_values"}:
            if self._has_shared_experts:
                raise DataError("This model's vision tower has experts, so it takes images only in a run of one rank.")
            if (lengths := self._lengths(ids.cpu(), given, rest)) is None:
                return batch
            parts = {key: value.split(lengths[key]) for key, value in given.items()}
        else:
            rest |= given
        if self._has_axes and isinstance(positions := rest.get("position_ids"), Tensor) and positions.ndim == 3:
            if positions.shape[1] not in (1, len(ids)):
                raise DataError(f"position_ids is {list(positions.shape)}. It must be [axes, {len(ids)}, length].")
            parts["position_ids"] = rest.pop("position_ids").expand(-1, len(ids), -1).split(1, dim=1)
        if not parts:
            return batch
        return rest | {BY_ROW: [{key: each[row] for key, each in parts.items()} for row in range(len(ids))]}

    def _lengths(self, ids: Tensor, given: dict[str, Any], rest: dict[str, Any]) -> dict[str, list[int]] | None:
        """How many entries of each part each row has. None for a form that has one for each row anyway."""
        if not all(isinstance(value, Tensor) and value.ndim for value in given.values()):
            return None
        pixels = given["pixel_values"]
        grid = given.get("image_grid_thw")
        is_image = ids.eq(self._config.image_token_id)
        edges = F.pad(is_image.int(), (1, 1)).diff()  # [rows, length + 1]
        runs = (edges == -1).nonzero()[:, 1] - (edges == 1).nonzero()[:, 1]
        count = len(pixels if grid is None else grid)
        per_row = (edges == 1).sum(1)
        tokens = is_image.sum(1)
        expected = self._tokens_of_each(given)
        if expected is not None and expected.tolist() != runs.tolist():
            raise DataError(
                f"The batch's images need {expected.tolist()} image tokens, and input_ids has runs of {runs.tolist()}. "
                + ADVICE
            )
        if grid is not None and self._needs_types and rest.keys().isdisjoint({"mm_token_type_ids", "position_ids"}):
            raise DataError(f"The batch has images but no mm_token_type_ids, which give their positions. {ADVICE}")
        if grid is None and pixels.ndim == 5 and count == len(ids):
            return None  # [rows, images, channels, height, width]
        if len(runs) != count:
            # Images of one size may stand side by side, or be broken into lines.
            each = int(tokens.sum()) // max(1, count)
            if each and each * count == tokens.sum() and not (tokens % each).any():
                per_row = tokens // each
            elif count == len(ids) and grid is None:
                return None
            else:
                raise DataError(f"The batch has {count} images, and input_ids has places for {len(runs)}. {ADVICE}")
        fitting = {count: per_row.tolist()}
        if grid is not None:
            patches = [int(part.sum()) for part in grid.cpu().prod(-1).split(fitting[count])]
            fitting[sum(patches)] = patches
        for key, value in given.items():
            if len(value) not in fitting or (key == "pixel_values" and len(value) != max(fitting)):
                raise DataError(f"{key} has {len(value)} entries, which does not fit the {count} images. {ADVICE}")
        return {key: fitting[len(value)] for key, value in given.items()}

    def _tokens_of_each(self, given: dict[str, Tensor]) -> Tensor | None:
        """The model would find a mismatch too, but only on the rank that has the row, while the others wait."""
        vision = getattr(self._config, "vision_config", None)
        if "image_grid_thw" in given and (side := getattr(vision, "spatial_merge_size", None)):
            return given["image_grid_thw"].prod(-1) // side**2
        if "image_position_ids" in given and (side := getattr(vision, "pooling_kernel_size", None)):
            return (given["image_position_ids"] != -1).all(-1).sum(-1) // side**2
        return None


def with_images_joined(rows: Mapping[str, Any]) -> Mapping[str, Any]:
    """Rows without an image come out as a batch of text, so that the tower does not run for them."""
    if BY_ROW not in rows:
        return rows
    own = rows[BY_ROW]
    parts = {key: torch.cat([row[key] for row in own], dim=int(key == "position_ids")) for key in own[0]}
    rest = {key: value for key, value in rows.items() if key != BY_ROW}
    return rest | {key: value for key, value in parts.items() if len(value)}
