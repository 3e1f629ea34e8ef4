"""Config files: JSON, TOML, YAML and `.env`."""

import io
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli
import yaml
from dotenv.parser import parse_stream

from dbcache.config.fields import Settings, unquote
from dbcache.config.keys import read_keys
from dbcache.config.variables import CONFIG, read_variables
from dbcache.files import read_text

MAX_BYTES = 64 * 1024
_PASTED = {0xA0: " ", 0xFEFF: None}  # no-break spaces from a web page, and the marks of files that were joined


def read_environment(environ: Mapping[str, str]) -> Settings:
    """The variables, over the file that DBCACHE_CONFIG names."""
    path = unquote(environ.get(CONFIG, ""))
    try:
        return Settings((read_file(path) if path else {}) | read_variables(environ))
    except OSError as error:
        raise ValueError(f"{CONFIG} is {path!r}, but must name a config file ({error.strerror})") from None


def read_file(path: str | Path) -> Settings:
    path = Path(path).expanduser()
    # ".env.local" and Notepad's "cache.yaml.txt" have their format before the last dot.
    suffixes = [part for part in path.name.lower().split(".")[1:] if part in PARSERS]
    text = read_text(path, MAX_BYTES).translate(_PASTED)
    if not suffixes:
        raise ValueError(f"{path} has no known format: end its name in .json, .toml, .yaml, .yml or .env")
    try:
        data = PARSERS[suffixes[-1]](text) if text.strip() else None
    except (ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise ValueError(f"{path} cannot be read as {suffixes[-1].upper()}: {cause}") from None
    except RecursionError:
        raise ValueError(f"{path} cannot be read: it is nested too deeply") from None
    if data is None:
        raise ValueError(f"{path} holds no settings")
    if suffixes[-1] != "env":
        return read_keys(_beside(path, data, "profile"), str(path))
    if unquote(data.get(CONFIG, "")):
        raise ValueError(f"{CONFIG} in {path}: one config file cannot name another")
    if settings := read_variables(_beside(path, data, "DBCACHE_PROFILE"), str(path)):
        return settings
    raise ValueError(f"{path} holds no settings: their names start with DBCACHE_ or SGLANG_CACHE_DIT_")


def _beside(path: Path, data: Any, key: str) -> Any:
    """A relative path in a file starts at that file's folder."""
    name = data.get(key) if isinstance(data, dict) else None
    if isinstance(name, str) and unquote(name).lower() not in ("", "none", "null"):
        return data | {key: str(path.parent / Path(unquote(name)).expanduser())}
    return data


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key} is given twice, as {result[key]!r:.80} and {value!r:.80}")
        result[key] = value
    return result


def _parse_yaml(text: str) -> Any:
    """Scalars stay text for their field to read, since YAML would take the mask 0110 for octal."""
    size = 0

    def convert(node: yaml.Node | None) -> Any:
        nonlocal size
        size += max(len(node.value), 1) if isinstance(node, yaml.ScalarNode) else 1
        if size > 2 * MAX_BYTES:
            raise ValueError(f"its aliases expand to more than {2 * MAX_BYTES:,} characters")
        if isinstance(node, yaml.MappingNode):
            own = _unique((str(convert(key)), convert(value)) for key, value in node.value)
            return own.pop("<<") | own if isinstance(own.get("<<"), dict) else own
        if isinstance(node, yaml.SequenceNode):
            return [convert(item) for item in node.value]
        return None if node is None or node.tag.endswith(":null") else node.value

    return convert(yaml.compose(text, yaml.SafeLoader))


def _parse_env(text: str) -> dict[str, str]:
    """As in a shell, the last line for a name wins."""
    variables = {}
    for line in parse_stream(io.StringIO(text)):
        if line.error or (line.key and line.value is None and "CACHE" in line.key.upper()):
            raise ValueError(f"{line.original.string.strip()!r:.80} is not NAME=value")
        if line.key:
            variables[line.key.upper()] = line.value or ""
    return variables


PARSERS: dict[str, Any] = {
    "json": lambda text: json.loads(text, object_pairs_hook=_unique),
    "toml": tomli.loads,
    "yaml": _parse_yaml,
    "yml": _parse_yaml,
    "env": _parse_env,
}
