"""Checks a path that a user gives."""

import os
import re
from pathlib import Path

from sennit.errors import OptionError

# `Path` has already made one slash of the two. One letter before the colon is a Windows drive.
URL = re.compile(r"([a-z][a-z0-9+.-]+)(::[a-z0-9+.:-]*)?:(/|$)", re.IGNORECASE)


def local_path(path: str | os.PathLike[str]) -> Path:
    """A URL would make a local folder with a name such as `s3:`."""
    if found := URL.match(os.fspath(path)):
        raise OptionError(
            f"{os.fspath(path)} is a {found[1]}:// URL, and Sennit reads and writes only local paths. "
            "Use a local folder, or mount the bucket."
        )
    return Path(path)
