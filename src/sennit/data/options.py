"""The data's options: the one definition behind flags and config keys."""

import io
from dataclasses import dataclass
from pathlib import Path

from sennit.errors import OptionError
from sennit.options import require_choice, require_number


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read the data and fill sequences with it."""

    held_out: float = 0.0
    """What to keep out of training and measure the loss on: a share below 1, or a number of rows."""
    packing: bool = True
    """Fill each sequence with several documents."""
    text_column: str | None = None
    """The column of plain text. By default "text"."""
    prompt_column: str | None = None
    """The column of prompts. By default "prompt"."""
    completion_column: str | None = None
    """The column of answers to the prompts. By default "completion"."""
    messages_column: str | None = None
    """The column of chat messages. By default "messages" or "conversations"."""
    encoding: str = "utf-8"
    """The encoding of the files, such as utf-16 or cp1252."""
    split: str = "train"
    """The split of a Hub dataset, or of a folder whose files are named after splits."""
    data_config: str | None = None
    """The configuration of a Hub dataset that has several."""
    cache_dir: Path | None = None
    """Where tokens are kept between runs. By default "sennit" in Hugging Face's folder for assets."""

    def __post_init__(self) -> None:
        require_number("held_out", self.held_out, allow_zero=True)
        if self.held_out > 1 and self.held_out % 1:
            raise OptionError(f"held_out={self.held_out} must be a share below 1, or a whole number of rows.")
        require_choice("packing", self.packing, (True, False))
        columns = ("text_column", "prompt_column", "completion_column", "messages_column")
        for name in (*columns, "data_config", "split", "encoding"):
            value = getattr(self, name)
            if not (isinstance(value, str) and value.strip()) and (value is not None or name in ("split", "encoding")):
                raise OptionError(f"{name}={value!r} must be a name.")
        if sum(map(bool, (self.text_column, self.prompt_column or self.completion_column, self.messages_column))) > 1:
            given = " and ".join(name for name in columns if getattr(self, name))
            raise OptionError(f"{given} name different kinds of row. Give text, prompt and completion, or messages.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise OptionError(f"encoding={self.encoding!r} is unknown. Use one such as utf-8 or cp1252.") from None
        if not isinstance(self.cache_dir, str | Path | None):
            raise OptionError(f"cache_dir={self.cache_dir!r} must be a folder's path.")
