"""The prompt file: one prompt a line, or a table that gives each prompt its image."""

import csv
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dbcache.files import read_text

MAX_BYTES = 1024 * 1024
COLUMNS = {"prompt", "image"}
DELIMITERS = ",;\t|"
PROMPT_NAMES = {"prompts", "text", "caption"}  # as other tools name that column


def read_prompts(path: Path) -> list[dict[str, Any]]:
    """Each prompt's own arguments of the pipeline's call. Blank lines and repeats are dropped."""
    text = read_text(path, MAX_BYTES).replace("\ufeff", "")  # files that were joined have several marks
    if "\0" in text:
        raise ValueError(f"{path} holds a NUL, which no prompt does: save it as UTF-8")
    lines = text.split("\n")
    is_table = path.suffix.lower() in (".csv", ".tsv")
    if header := _find_header(lines, is_table):
        rows = list(_read_table(path, text, *header))
    elif is_table:
        rows = [(prompt, None) for prompt in _only_column(path, text)]
    else:
        rows = [(_spaced(line), None) for line in lines if line.strip()]
    if not rows:
        raise ValueError(f"{path} holds no prompts: write one on each line")
    return [
        {"prompt": prompt} | ({"image": read_image(image)} if image else {}) for prompt, image in dict.fromkeys(rows)
    ]


def read_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    with Image.open(path.expanduser()) as opened:
        return ImageOps.exif_transpose(opened).convert("RGB")


def _find_header(lines: list[str], is_table: bool) -> tuple[int, str] | None:
    """The header's line number and delimiter. Outside a .csv or .tsv file, a header must name both columns."""
    first = next((line for line in lines if line.strip() and not line.startswith("sep=")), None)
    for number, line in enumerate(lines, 1):
        delimiter = max(DELIMITERS, key=line.count)
        names = {name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))}
        if names >= COLUMNS or (is_table and (names & COLUMNS or (line is first and names & PROMPT_NAMES))):
            return number, delimiter
    return None


def _only_column(path: Path, text: str) -> Iterator[str]:
    """Of a table with no header."""
    lines = [line for line in text.split("\n") if line.strip()]
    delimiter = next((each for each in ";\t" if all(each in line for line in lines)), ",")
    reader = csv.reader(io.StringIO(text), delimiter="\t" if path.suffix.lower() == ".tsv" else delimiter, strict=True)
    mend = "Add a first line that names the column prompt. If each line is one prompt, rename the file to .txt"
    try:
        for cells in reader:
            if len(filled := [_spaced(cell) for cell in cells if cell.strip()]) > 1:
                raise ValueError(f"{path}, line {reader.line_num}, has several cells, and no header. {mend}")
            yield from filled
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {reader.line_num}: {error}. Close the quote, or rename the file to .txt"
        ) from None


def _read_table(path: Path, text: str, header: int, delimiter: str) -> Iterator[tuple[str, Path | None]]:
    """What stands above the header, such as a title, is skipped."""
    body = text.split("\n", header - 1)[-1]
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)

    def fault(what: str) -> ValueError:
        return ValueError(f"{path}, line {header + reader.line_num - 1}: {what}")

    try:
        names = [name.strip().lower() for name in next(reader)]
        if "prompt" not in names:
            names = ["prompt" if name in PROMPT_NAMES else name for name in names]
        if names.count("prompt") != 1 or names.count("image") > 1:
            raise fault("the header needs one column named prompt, and at most one named image")
        if others := [name for name in names if name and name not in COLUMNS]:
            logging.getLogger("dbcache").warning("%s: these columns are ignored: %s", path, ", ".join(others))
        for cells in reader:
            filled = {index: cell.strip() for index, cell in enumerate(cells) if cell.strip()}
            if any(index >= len(names) or not names[index] for index in filled):
                raise fault(f"a cell has no column: put double quotes around a prompt that contains {delimiter!r}")
            if not (row := {names[index]: cell for index, cell in filled.items()}):
                continue
            if missing := COLUMNS.intersection(names) - row.keys():
                raise fault(f"fill in the {min(missing)}")
            image = None
            if "image" in row:
                image = path.expanduser().parent / Path(row["image"].replace("\\", "/")).expanduser()
                if not image.is_file():
                    raise fault(f"{image} does not exist: an image's path starts at the table's folder")
            yield _spaced(row["prompt"]), image
    except csv.Error as error:
        raise fault(f'{error}: inside a quoted prompt, write " as ""') from None


def _spaced(text: str) -> str:
    return " ".join(text.split())
