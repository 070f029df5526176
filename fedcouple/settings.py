"""Reads settings from a preset or a TOML file, applies `--set`, and gathers everything that is wrong."""

import contextlib
import copy
import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedcouple import plugins
from fedcouple.config import Config, Section, SiteGroup
from fedcouple.errors import FedcoupleError, SettingsError

PRESETS = Path(__file__).parent / "presets"
MAX_FILE_BYTES = 1 << 20
_PATH_KEYS = ("data.path", "data.test-path", "strategy.trusted-path")
_IMPORT_KEYS = (".name", "model.loss", "model.metrics", "training.optimizer", ".transform")  # by their ends
_TEXT_KEYS = (*_PATH_KEYS, "data.label", "strategy.output-layer")  # never numbers, even if they look it
_NESTED = ("sites.", "training.optimizer-options.")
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
        elif isinstance(value, str) and key.endswith(_IMPORT_KEYS) and plugins.is_import_path(value):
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
            if isinstance(value, dict):
                del flat[key]
                flat |= flatten({key: value})
            elif isinstance(value, str) or key not in _TEXT_KEYS or (key == "data.label" and text[0] == "["):
                flat[key] = value
    return anchored(flat, Path()), problems


def _known_keys(group: str) -> Iterator[str]:
    yield from (f"sites.{group}.{field.alias}" for field in SiteGroup.model_fields.values())
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            yield from (f"{name}.{inner.alias}" for inner in type(field.default).model_fields.values())
        else:
            yield name


def unknown_key(key: str) -> str:
    group = key.split(".")[1] if key.startswith("sites.") else "NAME"
    similar = difflib.get_close_matches(key, list(_known_keys(group)), n=1)
    return f"{key}: unknown key" + "".join(f"; did you mean {name}?" for name in similar)


def _setting_in(location: Sequence[object]) -> list[str]:
    """The parts of a key, without the list positions and type names that pydantic adds."""
    return [str(part) for part in location[: 3 if location[0] == "sites" else 2]]


def describe_error(detail: Any, *within: str) -> str:
    """One of pydantic's errors as a line for the user."""
    key = ".".join(_setting_in([*within, *detail["loc"]]))
    if detail["type"] == "unexpected_keyword_argument":
        return f"{key.replace('_', '-')}: this strategy has no such option"
    if detail["type"] == "extra_forbidden":
        return unknown_key(key)
    if detail["type"] in ("model_type", "dict_type") and key.split(".")[0] == "sites":
        return f"{key}: a group is a table, [sites.NAME], with keys such as sites.NAME.label-noise"
    fault = detail["msg"].lower().removeprefix("value error, ")
    return f"{key.replace('_', '-')}: {fault}, not {detail['input']!r:.80}"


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
        *sections, name = key.split(".", 2 if key.startswith(_NESTED) else 1)
        branch = tree
        for section in sections:
            if not isinstance(branch.setdefault(section, {}), dict):
                branch[section] = {}
                problems.setdefault(section, f"{section}: input should be a table")
            branch = branch[section]
        branch[name] = copy.copy(value)
    try:
        return Config.model_validate(tree), problems
    except ValidationError as error:
        for detail in error.errors():
            *sections, name = _setting_in(detail["loc"])
            problems.setdefault(".".join([*sections, name]), describe_error(detail))
            reduce(getitem, sections, tree).pop(name, None)
    return Config.model_validate(tree), problems


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """Settings checked against the schema alone. `server.checks` also holds them against the data."""
    changes, malformed = parse_overrides(overrides)
    config, problems = validate(read_source(source) | changes)
    if malformed or problems:
        raise SettingsError([*malformed, *problems.values()])
    return config
