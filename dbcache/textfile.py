"""Text files as people save them: with a byte-order mark, in UTF-16, with Windows line ends."""

import codecs
from pathlib import Path


def read_text(path: str | Path, max_bytes: int) -> str:
    """The file's text, with "\\n" line ends. ValueError if it is too large, or is not text."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 (byte {error.start}): save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text file: save it as UTF-8")
    # Joining files leaves byte-order marks in the middle too.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in data:  # UTF-16 without a mark: the zeros are the high bytes of ASCII characters
        return "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    return "utf-8"
