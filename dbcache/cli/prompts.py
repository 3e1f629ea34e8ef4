"""The prompt file: one prompt a line, or a table that gives each prompt its other arguments too."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dbcache.cli.columns import ALIASES, SET_BY_THE_COMMAND, column_name, join_numbered_images, read_cell
from dbcache.files import read_text

MAX_BYTES = 1024 * 1024
# Outside a .csv or .tsv file, a line is a header only if it names the prompt and one of these.
USUAL_COLUMNS = {"image", "seed", "height", "width", "negative_prompt", *ALIASES, *ALIASES.values()}
DELIMITERS = ",;\t|"
ONE_CELL = "\x1f"  # a delimiter that no text holds
PROMPT_NAMES = {"prompts", "text", "caption"}  # as other tools name that column


def read_prompts(path: Path) -> list[dict[str, Any]]:
    """Each prompt's own arguments of the pipeline's call. Blank lines and repeats are dropped."""
    text = read_text(path, MAX_BYTES).replace("\ufeff", "")  # files that were joined have several marks
    if "\0" in text:
        raise ValueError(f"{path} holds a NUL, which no prompt does: save it as UTF-8")
    text = re.sub(r"^```\w*[ \t]*$", "", text, flags=re.MULTILINE)  # around what was copied from a chat
    lines = text.split("\n")
    is_table = path.suffix.lower() in (".csv", ".tsv")
    if header := _find_header(lines, is_table):
        rows = list(_read_table(path, text, *header))
    elif is_table:
        rows = [{"prompt": prompt} for prompt in _only_column(path, text)]
    else:
        rows = [{"prompt": _spaced(line)} for line in lines if line.strip()]
    if not rows:
        raise ValueError(f"{path} holds no prompts: write one on each line")
    distinct = {repr(sorted(row.items())): row for row in rows}.values()
    return [join_numbered_images({name: _opened(value) for name, value in row.items()}) for row in distinct]


def read_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    with Image.open(path.expanduser()) as opened:
        return ImageOps.exif_transpose(opened).convert("RGB")


def _opened(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_opened, value))
    return read_image(value) if isinstance(value, Path) else value


def _find_header(lines: list[str], is_table: bool) -> tuple[int, str] | None:
    """The header's line number and delimiter."""
    first = next((line for line in lines if line.strip() and not line.startswith("sep=")), None)
    for number, line in enumerate(lines, 1):
        delimiter = max(DELIMITERS, key=line.count)
        names = set(map(column_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))
        names_prompt = "prompt" in names or (is_table and line is first and bool(names & PROMPT_NAMES))
        names_other = bool(names & USUAL_COLUMNS)
        if (names_prompt and names_other) or (is_table and (names_prompt or "image" in names)):
            return number, delimiter
    return None


def _only_column(path: Path, text: str) -> Iterator[str]:
    """Of a table with no header."""
    lines = [line for line in text.split("\n") if line.strip()]
    delimiter = next((each for each in ";\t" if all(each in line for line in lines)), ",")
    reader = csv.reader(io.StringIO(text), delimiter="\t" if path.suffix.lower() == ".tsv" else delimiter, strict=True)
    advice = "Add a first line that names the column prompt. If each line is one prompt, rename the file to .txt"
    try:
        for cells in reader:
            if len(filled := [_spaced(cell) for cell in cells if cell.strip()]) > 1:
                raise ValueError(f"{path}, line {reader.line_num}, has several cells, and no header. {advice}")
            yield from filled
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {reader.line_num}: {error}. Close the quote, or rename the file to .txt"
        ) from None


def _read_table(path: Path, text: str, header: int, delimiter: str) -> Iterator[dict[str, Any]]:
    """What stands above the header, such as a title, is skipped. An empty cell leaves its argument as it would be."""
    body = text.split("\n", header - 1)[-1]
    if not any(each in body.split("\n", 1)[0] for each in DELIMITERS):
        delimiter = ONE_CELL  # a spreadsheet quotes only its own delimiter, and a lone column does not show which
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        names = _read_header(next(reader))
        for cells in reader:
            filled = {index: cell.strip() for index, cell in enumerate(cells) if cell.strip()}
            if any(index >= len(names) or not names[index] for index in filled):
                raise ValueError(f"a cell has no column: put double quotes around one that contains {delimiter!r}")
            row = {names[index]: cell for index, cell in filled.items()}
            if not row or all(name == column_name(cell) for name, cell in row.items()):  # joined files repeat a header
                continue
            if "prompt" not in row:
                raise ValueError("fill in the prompt")
            if len(row) > 1 and row["prompt"].lower().rstrip(":") in ("total", "totals", "sum"):
                raise ValueError("this looks like a row of totals, which is no request: remove it")
            yield {name: read_cell(name, cell, path.expanduser().parent) for name, cell in row.items()}
    except (ValueError, csv.Error) as error:
        advice = ': inside a quoted prompt, write " as ""' if isinstance(error, csv.Error) else ""
        raise ValueError(f"{path}, line {header + reader.line_num - 1}: {error}{advice}") from None


def _read_header(cells: list[str]) -> list[str]:
    names = list(map(column_name, cells))
    if "prompt" not in names:
        names = ["prompt" if name in PROMPT_NAMES else name for name in names]
    if names.count("prompt") != 1:
        raise ValueError("the header needs one column named prompt")
    for name in filter(None, names):
        if names.count(name) > 1:
            raise ValueError(f"two columns are named {name}. For several images, name them image_1, image_2 and so on")
        if name in SET_BY_THE_COMMAND:
            raise ValueError(f"the command sets {name} itself: remove that column. A column named seed gives the seed")
    return names


def _spaced(text: str) -> str:
    return " ".join(text.split())
