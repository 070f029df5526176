"""Replays the detector over a run's evidence. It never reads a simulation's ground truth."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from json import dumps
from pathlib import Path
from typing import Any

from fedcouple.defence.screening.screen import Screen
from fedcouple.defence.verdicts import Verdict, class_name
from fedcouple.report.attacks import Finding, Replay, backdated, by_name, findings_of, replay
from fedcouple.report.rollback import is_deployment, rollback_command
from fedcouple.runs.decisions import trusted_clients
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.gaps import find_gaps, spans

OPERATORS_CHOICES = ("trusted-clients", "false-alarm-rate")
NOISE = "The run used differential privacy or clients' own noise, which can hide an attack."


@dataclass(frozen=True)
class Audit:
    classes: Sequence[str] | None
    rounds: int  # that the run did
    replay: Mapping[int, Sequence[Verdict]]  # of the rounds that have evidence
    attacks: list[Finding]
    doubts: dict[str, int]  # clients held without proof, each with the round from which
    coupled_layers: list[str]  # in which those clients' updates are coupled
    blind: bool  # whether an attack could have begun unseen
    limits: list[str]  # what the evidence cannot show

    @property
    def clients(self) -> list[str]:
        return sorted({client for attack in self.attacks for client in attack.clients}, key=by_name)

    @property
    def attacked(self) -> bool | None:
        return True if self.attacks else None if self.blind or self.doubts else False

    @property
    def last_clean_round(self) -> int | None:
        """The round before the first sign of an attack. Finding none clears no round."""
        return min(self.attacks[0].since, *self.doubts.values(), self.rounds) - 1 if self.attacks else None

    @property
    def headline(self) -> str:
        if len(self.attacks) > 1:
            return f"{len(self.attacks)} attacks by {counted(len(self.clients), 'client')}"
        if self.attacks:
            return self.describe(self.attacks[0])
        if not self.replay:
            return "No evidence to audit"
        if self.coupled_layers:
            group = f"{counted(len(self.doubts), 'client')} in {', '.join(self.coupled_layers)}"
            return (
                f"A coupled group of {group} from round {min(self.doubts.values())}: "
                "an attack, or a change of data that they share"
            )
        if self.doubts:
            return f"Cannot tell an attack from a change of data in round {min(self.doubts.values())}"
        return "Found nothing, but could have missed an attack" if self.blind else "No attack found"

    def describe(self, attack: Finding) -> str:
        deed = "sent updates that work against the model"
        if attack.flip:
            source, target = (class_name(index, self.classes) for index in attack.flip)
            deed = f"relabelled {'many classes' if attack.many_sources else source} as {target}"
        return f"{counted(len(attack.culprits), 'client')} {deed} from round {attack.since}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def audit(folder: RunFolder) -> Audit:
    classes, last, settings = folder.about.get("classes"), folder.last_round(), folder.settings()
    chosen = settings.get("strategy", {})
    options = {key.replace("-", "_"): chosen[key] for key in OPERATORS_CHOICES if key in chosen}
    options["trusted_clients"] = [*options.get("trusted_clients", ()), *trusted_clients(folder)]

    def screen() -> Screen:
        return Screen(class_names=classes, bans=False, **options)

    found = replay(folder.evidence(last, skip_damaged=True), screen())
    attacks = backdated(findings_of(found), folder.evidence(last, skip_damaged=True), screen())
    attacks.sort(key=lambda attack: attack.since)
    named = {client for attack in attacks for client in attack.clients}
    doubts = {client: since for client, since in found.held.items() if client not in named}

    blind_spots = list(map(str, find_gaps(folder, read=found.verdicts, until=last)))
    noised = any(settings.get("training", {}).get(key) for key in ("gradient-noise", "update-noise"))
    if noised or any("privacy" in line and line["round"] in found.verdicts for line in folder.rounds()):
        blind_spots.append(NOISE)
    if found.verdicts and found.calibrated_from is None:
        blind_spots.append("Too few clients took part twice for the detector to learn what is usual.")
    limits = [*blind_spots, *_limits(found, attacks, doubts)]
    blind = bool(blind_spots or not found.verdicts)
    return Audit(classes, last, found.verdicts, attacks, doubts, found.coupled_layers(doubts), blind, limits)


def _limits(found: Replay, attacks: Sequence[Finding], doubts: Mapping[str, int]) -> list[str]:
    limits = []
    if doubts:
        limits.append(
            f"Not accused: {', '.join(sorted(doubts, key=by_name))}. Their updates changed from round "
            f"{min(doubts.values())} in a way that poisoning produces, but so can new data. "
            "A restart keeps them, so give it the filter."
        )
    if attacks:
        alarm = min(culprit.flagged[0] for culprit in attacks[0].culprits)
        if alarm > attacks[0].since:
            limits.append(f"The first alarm came in round {alarm}; the start is estimated by looking back.")
        limits.append(
            "Attackers stand out less once a model has learned their poison, so some may be missing."
        )
    elif found.calibrated_from:
        limits.append(
            f"An attack already under way in {spans(range(1, found.calibrated_from))} can pass for "
            "a site that is merely different, and a faint one for chance. So no round is called clean."
        )
    if found.verdicts and not found.has_head:
        limits.append("The model has no output layer that can be read, so no flip can be named.")
    return limits


def clean_checkpoint(folder: RunFolder, found: Audit) -> int | None:
    """The latest kept checkpoint that no attack had reached."""
    clean = found.last_clean_round or 0
    return max((number for number in folder.numbers_of("checkpoints") if number <= clean), default=None)


def restart_command(folder: RunFolder, found: Audit, path: Path) -> list[str] | None:
    """The command that redoes the attacked rounds, for a run at `path` that fedcouple's own loop made."""
    settings, deployed = folder.settings(), is_deployment(folder)
    if not found.attacks or not (deployed or "federation" in settings):
        return None
    path = path.resolve() if str(path).startswith("-") or path.name in ("", "..") else path
    if deployed:
        return rollback_command(folder, path, clean_checkpoint(folder, found), found.clients)
    excluded = sorted({*settings["federation"].get("exclude", ()), *found.clients}, key=by_name)
    command = ["fedcouple", "simulate", str(path / "config.toml")]
    if (number := clean_checkpoint(folder, found)) is not None:
        command += ["--from", str(path), "--from-round", str(number)]
    names = dumps(excluded, ensure_ascii=False, separators=(",", ":"))  # a JSON list of text is TOML too
    return [*command, "--set", f"federation.exclude={names}", "--out", f"{path}-restarted"]


def findings(folder: RunFolder, found: Audit, path: Path) -> dict[str, Any]:
    """The audit as plain values."""
    command = restart_command(folder, found, path)
    return {
        "attacked": found.attacked,
        "rounds": found.rounds,
        "rounds_audited": len(found.replay),
        "attacks": [{"description": found.describe(attack), **asdict(attack)} for attack in found.attacks],
        "clients": found.clients,
        "doubts": found.doubts,
        "coupled_layers": found.coupled_layers,
        "last_clean_round": found.last_clean_round,
        "checkpoint": clean_checkpoint(folder, found),
        "restart": command and shlex.join(command),
        "limits": found.limits,
    }
