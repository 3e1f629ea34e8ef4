"""The columns of a prompts table, each of which is an argument of its row's request."""

import ast
import inspect
import json
import logging
import math
import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

SEED = "seed"
SET_BY_THE_COMMAND = ("generator", "output_type", "return_dict")
# As the command's options and other tools name them. They stand for the argument only where it has no such one.
ALIASES = {"steps": "num_inference_steps", "frames": "num_frames", "guidance": "guidance_scale", "mask": "mask_image"}
_TEXTS = re.compile(r"prompt(_\d)?$")
_PICTURES = re.compile(r"(^|_)(image|mask)s?$")
_LISTS = re.compile(r"(^|_)(image|mask)s$")
_COUNTS = re.compile(r"^(seed|steps|frames|height|width|num_\w+)$")
_AMOUNTS = re.compile(r"^(guidance|strength|\w+_scale(_\d)?)$")
_OTHER_SETTINGS = re.compile(r"^(size|resolution|cfg|negative|sampler|scheduler|lora)$")
_NUMBERED = re.compile(r"(\w*?images?)_?(\d+)")
_PICTURE_FILE = re.compile(r"\.(png|jpe?g|webp|bmp|tiff?|gif)$", re.IGNORECASE)
_BETWEEN_FILES = re.compile(r"(?<=\w)\s*[|;,\n]\s*")


def column_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def read_cell(column: str, text: str, folder: Path) -> Any:
    """Raises a ValueError that says what the cell should hold. Pictures are given as their paths."""
    if _TEXTS.search(column):
        return " ".join(text.split())
    if _PICTURES.search(column) or _NUMBERED.fullmatch(column) or _names_pictures(text, folder):
        paths = _read_paths(text, folder)
        return paths if len(paths) > 1 or _LISTS.search(column) else paths[0]
    digits = unicodedata.normalize("NFKC", text)  # as an input method for Chinese or Japanese types them
    if _COUNTS.match(column):
        return _read_count(column, digits)
    text = digits if _AMOUNTS.match(column) else text
    value = read_value(text)
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"{column} is {text!r}, where the comma may mark decimals or thousands: write it with a point")
    if re.fullmatch(r"[+-]?\d+,\d+([eE][+-]?\d+)?", text):  # a decimal comma
        return float(text.replace(",", "."))
    is_number = type(value) in (int, float) and math.isfinite(value)
    if _AMOUNTS.match(column) and not (is_number or isinstance(value, list)):
        raise ValueError(f"{column} is {text!r}, but must be a number, such as 4.5")
    return value


def read_value(text: str) -> Any:
    """A number, a switch, a list or a dictionary, as JSON, Python or a spreadsheet writes it. Or else the text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    text_with_minus = text.replace("\u2212", "-")
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text_with_minus)
    return text


def join_numbered_images(row: dict[str, Any]) -> dict[str, Any]:
    """The columns image_1, image_2 and so on make one list, after any that is named image."""
    numbered = sorted((found[1], int(found[2]), name) for name in row if (found := _NUMBERED.fullmatch(name)))
    joined = {name: value for name, value in row.items() if not _NUMBERED.fullmatch(name)}
    for argument, _, name in numbered:
        joined[argument] = [*_listed(joined.get(argument, [])), *_listed(row[name])]
    return joined


def check_columns(rows: Sequence[dict[str, Any]], pipe: Any, path: Path | None) -> list[dict[str, Any]]:
    """The rows under the names of the pipeline's arguments. A table may have notes, but no misspelled argument."""
    arguments = {name.lower(): name for name in inspect.signature(pipe.__call__).parameters}
    names = {"prompt": "prompt", SEED: SEED} | {alias: name for alias, name in ALIASES.items() if name in arguments}
    names |= {"images": "image"} if "image" in arguments else {}
    names |= arguments
    unknown = list(dict.fromkeys(column for row in rows for column in row if column not in names))
    for column in unknown:
        nearest = get_close_matches(column, names, n=1, cutoff=0.8)
        if nearest or any(kind.search(column) for kind in (_PICTURES, _AMOUNTS, _COUNTS, _OTHER_SETTINGS)):
            advice = f"Rename it to {names[nearest[0]]}, or remove it" if nearest else "Rename it, or remove it"
            raise ValueError(f"{path} has the column {column}, which is no argument of {type(pipe).__name__}. {advice}")
    if unknown:
        text = "%s: these columns are no arguments of %s, and are ignored: %s"
        logging.getLogger("dbcache").warning(text, path, type(pipe).__name__, ", ".join(unknown))
    renamed = [{names[column]: value for column, value in row.items() if column in names} for row in rows]
    for row, own in zip(rows, renamed, strict=True):
        if len(own) < len(row.keys() & names.keys()):
            raise ValueError(f"{path} has two columns for one argument, among {', '.join(row)}: remove one")
    return renamed


def _read_count(column: str, text: str) -> int:
    """A count has no decimals, so its separators mark thousands. Only 30.000 could be either."""
    if re.fullmatch(r"\+?\d{1,20}([.,]0{1,2})?", text):
        return int(re.split("[.,]", text)[0])
    if re.fullmatch(r"[1-9]\d{0,2}([., ']\d{3})+", text) and not re.fullmatch(r"\d+[.,]000", text):
        return int(re.sub(r"\D", "", text))
    raise ValueError(f"{column} is {text!r}, but must be a whole number in plain digits, such as 1024")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _names_pictures(text: str, folder: Path) -> bool:
    """In a column whose name does not tell, as for a depth map."""
    with suppress(ValueError):
        return bool(_PICTURE_FILE.search(text) and _read_paths(text, folder))
    return False


def _read_paths(text: str, folder: Path) -> list[Path]:
    def path_of(name: str) -> Path:
        return folder / Path(str(name).strip().replace("\\", "/")).expanduser()

    listed = read_value(text) if text.startswith("[") else None
    if isinstance(listed, list) and listed:
        paths = list(map(path_of, listed))
    elif _is_file(path_of(text)):
        paths = [path_of(text)]
    else:
        paths = [path_of(name) for name in _BETWEEN_FILES.split(text) if name]
    for path in paths:
        if not _is_file(path):
            raise ValueError(f"{path} does not exist: an image's path starts at the table's folder")
    return paths


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file fails on a long text)
