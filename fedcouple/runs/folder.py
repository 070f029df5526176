"""Creates and reads a run folder."""

import contextlib
import copy
import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import tomli_w

from fedcouple import __version__
from fedcouple.defence.evidence import Evidence
from fedcouple.errors import FedcoupleError
from fedcouple.runs.storage import read_json, unpack, write_atomically, write_json
from fedcouple.runs.upgrade import Upgrade

FORMAT = 1
_ROUND_NAME = re.compile("[0-9]{6}|[1-9][0-9]{6,}")

Line = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """Everything that the round after `round` starts from."""

    round: int
    model: dict[str, np.ndarray]
    defence: dict[str, Any]
    pardoned: list[str]  # pardons already granted, which a resumed run must not grant again
    coalition: dict[str, Any] = field(default_factory=dict)  # what simulated attackers remember


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).absolute()
        if not (self.path / "run.json").is_file():
            raise FedcoupleError(f"{path} is not a run folder: it has no run.json.")
        self.about: dict[str, Any] = read_json(self.path / "run.json")
        if self.about.get("format") != FORMAT:
            raise FedcoupleError(
                f"{path} has run format {self.about.get('format')}, and this fedcouple reads format {FORMAT}."
            )

    @classmethod
    def create(cls, path: Path | str, settings: Mapping[str, Any], **about: Any) -> Self:
        """A new run in a folder that is missing or empty."""
        path = Path(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            if any(entry.name != "lost+found" for entry in path.iterdir()):
                raise FileExistsError
            path.chmod(0o700)
            (path / "evidence").mkdir()  # of two runs that start at once, one fails here
            (path / "checkpoints").mkdir()
        except FileExistsError:
            raise FedcoupleError(
                f"{path} already exists and is not an empty folder. Choose another, or resume the run in it."
            ) from None
        except OSError as error:
            raise FedcoupleError(f"Cannot create the run folder {path}: {error.strerror}.") from error
        write_atomically(path / "rounds.jsonl", b"")
        write_json(path / "summary.json", {"format": FORMAT, "status": "running"})
        _write_settings(path, settings, {"format": FORMAT, "version": __version__, **about})
        return cls(path)

    def describe(self, **about: Any) -> None:
        """Add to what run.json says of the run."""
        self.about.update(about)
        write_json(self.path / "run.json", self.about)

    def change_settings(self, settings: Mapping[str, Any]) -> None:
        self.about = _write_settings(self.path, settings, self.about)

    def settings(self) -> dict[str, Any]:
        """What config.toml says, or what the run recorded where that file is damaged."""
        recorded = self.recorded_settings()
        with contextlib.suppress(OSError, ValueError):
            text = (self.path / "config.toml").read_text(encoding="utf-8-sig")
            if not tomli_w.dumps(recorded).startswith(text):  # a cut can leave valid TOML
                return tomllib.loads(text)
        return recorded

    def recorded_settings(self) -> dict[str, Any]:
        """The settings that the run was made with, whatever has been done to config.toml since."""
        if "settings" in self.about:
            return copy.deepcopy(self.about["settings"])
        # Up to version 0.2, config.toml was the only record. Its last table was [engine].
        file = self.path / "config.toml"
        try:
            settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise FedcoupleError(f"Cannot read {file}: {error}") from error
        of_drop_in = list(settings) == ["strategy"] and "name" in settings["strategy"]
        if "engine" not in settings and not of_drop_in:
            raise FedcoupleError(f"Cannot read {file}: it has been cut short.")
        return settings

    def summary(self) -> dict[str, Any]:
        summary = read_json(self.path / "summary.json")
        if "status" not in summary:
            raise FedcoupleError(f"Cannot read {self.path / 'summary.json'}: it has no status.")
        return summary

    @property
    def origin(self) -> Path | None:
        """The folder of the run that this one started from."""
        return Path(self.about["origin"]["path"]) if "origin" in self.about else None

    @property
    def inherited_rounds(self) -> int:
        """How many rounds came from the run that this one started from."""
        return int(self.about.get("origin", {}).get("round", 0))

    @property
    def simulated(self) -> bool:
        # Up to version 0.2 only the truth told, which a simulation recorded before its first round.
        return bool(self.about.get("simulated", "truth" in self.about))

    def own_rounds(self) -> list[Line]:
        return self._lines("rounds.jsonl")

    def rounds(self) -> list[Line]:
        """The lines of the model's rounds, inherited ones first. `find_gaps` tells what they lack."""
        return self._lines("inherited.jsonl") + self.own_rounds()

    def _lines(self, name: str) -> list[Line]:
        file, lines = self.path / name, []
        try:
            *whole, _unfinished = file.read_bytes().split(b"\n") if file.exists() else [b""]
        except OSError as error:
            raise FedcoupleError(f"Cannot read {file}: {error.strerror}.") from error
        for place, text in enumerate(whole, 1):
            try:
                line = json.loads(text)
            except ValueError:
                line = None
            if not (isinstance(line, dict) and {"round", "updates"} <= line.keys()):
                raise FedcoupleError(f"Line {place} of {file} is damaged. Delete it to go on without it.")
            lines.append(line)
        return lines

    def last_round(self) -> int:
        """How far the run got, by whichever of its files goes furthest."""
        reached = [0, *self.numbers_of("checkpoints"), *(line["round"] for line in self.rounds())]
        with contextlib.suppress(FedcoupleError):
            reached.append(self.summary().get("rounds", 0))
        # A round's evidence is written before its line, so the newest may belong to a round in flight.
        return max(reached + [number - 1 for number in self.numbers_of("evidence")])

    def file_of(self, kind: str, number: int) -> Path:
        return self.path / kind / f"{number:06d}.safetensors"

    def numbers_of(self, kind: str) -> list[int]:
        """The rounds that have a file of "evidence" or "checkpoints". Files by other names are not ours."""
        files = (self.path / kind).glob("*.safetensors")
        return sorted(int(file.stem) for file in files if _ROUND_NAME.fullmatch(file.stem))

    def _read[Stored](self, kind: str, number: int, shape: Callable[..., Stored]) -> Stored:
        try:
            return shape(**unpack(self.file_of(kind, number)))
        except TypeError as error:
            raise FedcoupleError(f"Cannot read {self.file_of(kind, number)}: {error}") from error

    def evidence(
        self, until: int | None = None, since: int = 1, *, skip_damaged: bool = False
    ) -> Iterator[tuple[int, Evidence]]:
        """The evidence of each round that has some. `find_gaps` tells what is left out."""
        upgrade = Upgrade(self.rounds)
        for number in self.numbers_of("evidence"):
            if since <= number and (until is None or number <= until):
                try:
                    yield number, self._read("evidence", number, partial(upgrade.evidence, number))
                except FedcoupleError:
                    if not skip_damaged:
                        raise

    def checkpoint(self, number: int | None = None, *, until: int | None = None) -> Checkpoint | None:
        """The checkpoint of a round. By default the newest that is whole, up to round `until`."""
        if number is None:
            for kept in reversed(self.numbers_of("checkpoints")):
                if until is None or kept <= until:
                    with contextlib.suppress(FedcoupleError):
                        return self.checkpoint(kept)
            return None
        checkpoint = self._read("checkpoints", number, Checkpoint)
        if checkpoint.round != number:
            raise FedcoupleError(f"{self.file_of('checkpoints', number)} holds round {checkpoint.round}.")
        return checkpoint


def _write_settings(path: Path, settings: Mapping[str, Any], about: Mapping[str, Any]) -> dict[str, Any]:
    """config.toml is the user's copy. A cut or an edit there must not change what the run is taken to be."""
    write_atomically(path / "config.toml", tomli_w.dumps(settings).encode())
    about = {**about, "settings": settings}
    write_json(path / "run.json", about)
    return about
