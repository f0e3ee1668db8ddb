"""Finds a chat's images, in its messages or in a column, and reads them."""

import base64
import io
import re
from pathlib import Path
from typing import Any

from sennit.data.values import decoded, is_empty
from sennit.errors import DataError

PLACE = "\0"
"""Stands for an image in a message's content. No text may have this character."""
SOURCES = "\0images"
"""The key under which a message has its images, until the chat takes them."""
TYPES = ("image", "image_url", "input_image")
TAG = "<image>"

Source = str | bytes
"""A path, a data: URL, or a file's contents."""


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in TYPES


def source_in(value: Any, where: str) -> Source | None:
    """None for a part that only marks the place of an image from the row's column."""
    if isinstance(value, dict):
        given = (value.get(key) for key in ("bytes", "image", "image_url", "path", "url"))
        return next((source_in(each, where) for each in given if not is_empty(each)), None)
    if not isinstance(value, str | bytes):
        raise DataError(f"{where} has the image {str(value)[:60]}. Give a file's path, or a data: URL.")
    return value


def take_images(messages: list[dict[str, Any]], column: Any, where: str) -> tuple[Source, ...]:
    """The chat's images, in order. Afterwards the messages have a `PLACE` for each, and nothing else of them."""
    if isinstance(column, str) and column.lstrip().startswith("["):
        column = decoded(column, f"{where}, column 'images'")
    listed = [] if column is None else column if isinstance(column, list) else [column]
    own = [source for message in messages for source in message.pop(SOURCES, ())]
    if listed and not own:
        asking = [message for message in messages if message["role"] != "assistant"]
        own = [None] * sum(message["content"].count(TAG) for message in asking)
        for message in asking:
            message["content"] = message["content"].replace(TAG, PLACE)
        if not own and (first := next((message for message in asking if message["role"] == "user"), None)):
            own = [None] * len(listed)
            first["content"] = PLACE * len(listed) + first["content"]
    given = [source for each in listed if (source := source_in(each, where))]
    if not own.count(None) == len(given) == len(listed):
        raise DataError(
            f"{where} has places for {own.count(None)} images, and {len(given)} in its column 'images'. "
            "Give each image part a path, or one entry in that column."
        )
    from_column = iter(given)
    return tuple(next(from_column) if source is None else source for source in own)


def locate(source: Source, folder: Path, where: str) -> Path | bytes:
    """`folder` is the data file's."""
    if isinstance(source, bytes):
        return source
    if source.startswith("data:"):
        try:
            return base64.b64decode(source.partition(";base64,")[2])
        except ValueError as error:
            raise DataError(f"{where} has a data: URL that is not base64 ({error}). Fix or remove the row.") from None
    if re.match(r"(?!file:)[a-z][a-z0-9+.-]*://", source, re.IGNORECASE):
        raise DataError(
            f"{where} has the image {source[:200]!r}, and images are not fetched. Download it, and give its path."
        )
    return (folder / source.removeprefix("file://")).absolute()


def read_image(place: Path | bytes, where: str) -> tuple[Any, bytes]:
    """The image as transformers would load it for inference, and its file's contents."""
    from PIL import Image, ImageOps

    try:
        if isinstance(place, Path) and not place.is_file():
            raise FileNotFoundError("there is no such file")
        contents = place.read_bytes() if isinstance(place, Path) else place
        return ImageOps.exif_transpose(Image.open(io.BytesIO(contents))).convert("RGB"), contents
    except Exception as error:  # Each format's decoder fails in a way of its own.
        name = f"the image {str(place)[:300]!r}" if isinstance(place, Path) else "its image"
        cause = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else str(error)[:200]
        raise DataError(f"{where}: cannot read {name}: {cause}. Fix the image, or remove the row.") from None
