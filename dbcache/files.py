"""Reading text, and writing files so that nothing is lost, however the process ends."""

import io
import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO


def read_text(path: str | Path, max_bytes: int) -> str:
    with Path(path).expanduser().open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 (byte {error.start}): save it as UTF-8") from None


@contextmanager
def whole(path: str | Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    path = Path(path).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device: name a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: make its folder first")
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")  # several ranks may write the same file
    try:
        with partial.open("wb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def keep_copy(path: Path) -> Path:
    """Copy a file that is about to be replaced to the first free name, such as results.1.json."""
    names = (path.with_name(f"{path.stem}.{n}{path.suffix}") for n in count(1))
    with whole(aside := next(name for name in names if not name.exists())) as file:
        file.write(path.read_bytes())
    return aside
