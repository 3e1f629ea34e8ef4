"""Text files as people save them: with a byte-order mark, in UTF-16, with Windows line ends."""

import json
from pathlib import Path


def read_text(path: str | Path, max_bytes: int) -> str:
    """The file's text, with "\\n" line ends. ValueError if it is too large, or is not text."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 (byte {error.start}): save it as UTF-8") from None
    nul_at_start = data.count(0) == 1 and 0 in data[:2]  # it makes UTF-8 look like UTF-16
    ends_in_utf8 = data.endswith(b"\n") and not text.endswith("\n")
    if "\0" in text or nul_at_start or ends_in_utf8:
        raise ValueError(f"{path} holds a NUL, so it is not text, or mixes UTF-8 with UTF-16: save it as UTF-8")
    # Joining files leaves byte-order marks in the middle too.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
