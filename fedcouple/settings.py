"""Reads settings from a preset or a TOML file, applies `--set`, and gathers everything that is wrong."""

import contextlib
import copy
import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedcouple import plugins
from fedcouple.config import Config, Section
from fedcouple.errors import FedcoupleError, SettingsError

PRESETS = Path(__file__).parent / "presets"
MAX_FILE_BYTES = 1 << 20
_PATH_KEYS = ("data.path", "data.test-path", "strategy.trusted-path")
_IMPORT_KEYS = ("data.name", "model.name", "attack.name", "strategy.name")
_TEXT_KEYS = (*_PATH_KEYS, "data.label", "strategy.output-layer")  # never numbers, even if they look it
_UNDECODED = re.compile(r"[\udc80-\udcff]")  # Python's stand-ins for a path's non-UTF-8 bytes

Flat = dict[str, Any]  # settings by dotted key


def preset_names() -> list[str]:
    return sorted(file.stem for file in PRESETS.glob("*.toml"))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FedcoupleError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes for settings.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FedcoupleError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise FedcoupleError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FedcoupleError(f"{path} is not valid TOML: {error}") from error


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Flat:
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def anchored(flat: Flat, folder: Path) -> Flat:
    """The settings with their relative paths made absolute from `folder`."""
    flat = dict(flat)
    for key, value in flat.items():
        if isinstance(value, str) and value and key in _PATH_KEYS:
            flat[key] = str((folder / Path(value).expanduser()).resolve())
        elif isinstance(value, str) and key in _IMPORT_KEYS and plugins.is_import_path(value):
            flat[key] = plugins.anchored(value, folder)
    return flat


def read_source(source: str, folder: Path = Path()) -> Flat:
    """A preset by name, or a TOML file."""
    path = PRESETS / f"{source}.toml" if source in preset_names() else folder / source
    if not path.exists():
        raise FedcoupleError(f"{source!r} is neither a file nor a preset ({', '.join(preset_names())}).")
    return anchored(flatten(read_toml(path)), path.parent)


def parse_overrides(overrides: Sequence[str]) -> tuple[Flat, list[str]]:
    """Each KEY=VALUE, with VALUE read as TOML where it is TOML and otherwise as text."""
    flat, problems = {}, []
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals):
            problems.append(f"--set {override!r}: write KEY=VALUE")
            continue
        flat[key] = text
        with contextlib.suppress(tomllib.TOMLDecodeError, RecursionError):
            value = tomllib.loads(f"value = {text}")["value"]
            if isinstance(value, str) or key not in _TEXT_KEYS:
                flat[key] = value
    return anchored(flat, Path()), problems


def _known_keys() -> Iterator[str]:
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            yield from (f"{name}.{inner.alias}" for inner in type(field.default).model_fields.values())
        else:
            yield name


def unknown_key(key: str) -> str:
    similar = difflib.get_close_matches(key, list(_known_keys()), n=1)
    return f"{key}: unknown key" + "".join(f"; did you mean {name}?" for name in similar)


def describe_error(detail: Any, *within: str) -> str:
    """One of pydantic's errors as a line for the user."""
    key = ".".join([*within, *map(str, detail["loc"])][:2])
    if detail["type"] == "unexpected_keyword_argument":
        return f"{key.replace('_', '-')}: this strategy has no such option"
    if detail["type"] == "extra_forbidden":
        return unknown_key(key)
    return f"{key.replace('_', '-')}: {detail['msg'].lower()}, not {detail['input']!r:.80}"


def validate(flat: Flat) -> tuple[Config, dict[str, str]]:
    """The settings with defaults in place of the bad ones, and each bad key with what is wrong."""
    tree: dict[str, Any] = {}
    problems = {
        key: f"{key}: {value!r} is not UTF-8 text; rename the file or folder"
        for key, value in flat.items()
        if isinstance(value, str) and _UNDECODED.search(value)
    }
    for key, value in flat.items():
        if key in problems:
            continue
        section, dot, name = key.partition(".")
        if dot and isinstance(tree.setdefault(section, {}), dict):
            tree[section][name] = copy.copy(value)
        else:
            tree[key] = value
    try:
        return Config.model_validate(tree), problems
    except ValidationError as error:
        for detail in error.errors():
            *sections, name = map(str, detail["loc"][:2])
            problems.setdefault(".".join([*sections, name]), describe_error(detail))
            (tree[sections[0]] if sections else tree).pop(name, None)
    return Config.model_validate(tree), problems


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """Settings checked against the schema alone. `server.checks` also holds them against the data."""
    changes, malformed = parse_overrides(overrides)
    config, problems = validate(read_source(source) | changes)
    if malformed or problems:
        raise SettingsError([*malformed, *problems.values()])
    return config
