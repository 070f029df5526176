"""Follows run folders as they fill, and prints how a run ended."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedcouple.defence.verdicts import Outcome, class_name
from fedcouple.errors import FedcoupleError
from fedcouple.report.numbers import score_text
from fedcouple.runs.decisions import Action, in_force, read_decisions
from fedcouple.runs.folder import Line, RunFolder
from fedcouple.runs.gaps import Cause, Gap, rounds_without_line
from fedcouple.server.budget import final_guarantee
from fedcouple.server.jobs import Job

WEAK_EPSILON = 10.0
METRICS_A_LINE = 4

# Names come from users and clients, so nothing printed here is markup.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
if not console.is_terminal:
    console.width = 250  # a log has room for a whole table


class Tail:
    """The lines that a run has added since the last look."""

    def __init__(self, out: Path) -> None:
        self._file, self._read = out / "rounds.jsonl", 0

    def new_lines(self) -> list[Line]:
        size = self._file.stat().st_size if self._file.exists() else 0
        if size <= self._read:
            self._read = size  # a resumed run cuts off the round that was in flight
            return []
        with self._file.open("rb") as file:
            file.seek(max(self._read - 1, 0))
            # The first piece ends a line that was seen; the last is a line still being written.
            *lines, unfinished = file.read().split(b"\n")
            lines, self._read = lines[bool(self._read) :], file.tell() - len(unfinished)
        return [json.loads(line) for line in lines]


class Follower:
    """A progress bar over the rounds of some runs. With `verbose`, also a line for each round."""

    def __init__(self, outs: Sequence[Path], rounds: int, *, verbose: bool = True) -> None:
        self._tails, self._verbose = [Tail(out) for out in outs], verbose
        self._seen = sum(len(tail.new_lines()) for tail in self._tails)
        self._rounds, self._told = rounds, set[str]()
        columns = (TextColumn("Rounds"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._bar = Progress(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        )
        self._task = self._bar.add_task("", total=rounds, completed=self._seen)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.update()
        if console.is_terminal:
            self._bar.stop()

    def update(self) -> None:
        for line in (line for tail in self._tails for line in tail.new_lines()):
            self._seen += 1
            self._bar.advance(self._task)
            if self._verbose:
                self._print(line)
            elif not console.is_terminal and self._seen % max(1, self._rounds // 20) == 0:
                console.print(f"{self._seen} of {self._rounds} rounds")

    def _print(self, line: Line) -> None:
        kept_out = [update for update in line["updates"] if Outcome(update["verdict"]).kept_out]
        parts = [f"Round {line['round']:>3}", f"{line['seconds']:5.2f} s"]
        if line["accuracy"] is not None:
            parts.append(f"accuracy {line['accuracy']:.4f}")
        parts += _metrics_of(line)[:METRICS_A_LINE]
        if kept_out:
            parts.append(f"{len(kept_out)} of {len(line['updates'])} kept out")
        if line["coupling"] and line["coupling"]["coupled"]:
            parts.append(f"λ-coupled (λ ≈ {line['coupling']['share']:.2f})")
        console.print("  ".join(parts))
        for update in kept_out:
            if update["verdict"] != Outcome.DROPPED:
                console.print(f"  {update['client']} {update['verdict']}: {update['reason']}")
        for notice in set(line.get("notices", ())) - self._told:
            self._told.add(notice)
            console.print(f"  {notice}")


def _metrics_of(scores: dict[str, Any]) -> list[str]:
    return [f"{name} {score_text(value)}" for name, value in scores.get("metrics", {}).items()]


def _guarantee_text(privacy: dict[str, Any]) -> str:
    epsilon = privacy["epsilon"]
    if epsilon is None:
        return f"no guarantee, because {privacy['void_because']}."
    text = f"ε = {epsilon:.4g} at δ = {privacy['delta']:g} ({privacy['adjacency']})."
    if privacy["nominal"]:
        text += " It is nominal: the noise comes from the seed, so whoever knows that can subtract it."
    if epsilon > WEAK_EPSILON:
        text += f" An ε above {WEAK_EPSILON:g} guarantees next to nothing; raise strategy.noise-multiplier."
    return text


def print_start(job: Job) -> None:
    """Say where the job begins, and what privacy it will have spent at its end."""
    if job.done:
        console.print(f"Going on from round {job.done}.")
    if job.superseded:
        console.print(
            f"Later rounds were not recorded whole, and are done again. Their files: {job.superseded}"
        )
    if guarantee := final_guarantee(job.config, RunFolder(job.out), job.done):
        console.print(
            f"Privacy by round {job.config.federation.rounds}: {_guarantee_text(asdict(guarantee))}"
        )


def completed_summary(folder: RunFolder) -> dict:
    summary = folder.summary()
    if summary["status"] != "completed":
        raise FedcoupleError(f"The run in {folder.path} failed: {summary.get('error', 'it stopped early')}")
    return summary


def print_outcome(out: Path) -> None:
    """Say what the run found. Raises if it did not complete."""
    folder = RunFolder(out)
    summary = completed_summary(folder)
    console.print()
    if summary["accuracy"] is not None:
        console.print(f"Accuracy after {summary['rounds']} rounds: {summary['accuracy']:.4f}")
    if metrics := _metrics_of(summary):
        console.print(f"Scores after {summary['rounds']} rounds: {', '.join(metrics)}")
    truth = folder.about.get("truth") or {"malicious": []}
    for source, _ in truth["flips"] if truth["malicious"] else ():
        _print_victim(folder, source, truth["start"])
    if "attack_success" in summary:
        console.print(f"Backdoor success rate: {summary['attack_success']:.4f}")
    print_bans(folder)
    if scored := summary.get("detection"):
        console.print(
            "Kept out {poisoned_dropped} of {poisoned_updates} poisoned updates and {honest_dropped} of "
            "{honest_updates} honest ones; banned {malicious_banned} malicious and {honest_banned} honest "
            "clients.".format(**scored)
        )
    if privacy := summary.get("privacy"):
        console.print(f"Privacy: {_guarantee_text(privacy)}")
    if missing := rounds_without_line(folder):
        console.print(str(Gap(Cause.NO_LINE, missing)))
    console.print(f"Run folder: {out}")
    from fedcouple.report.page import closing_report  # loads Matplotlib

    if page := closing_report(out):
        console.print(f"Report: {page}")


def _print_victim(folder: RunFolder, source: int, start: int) -> None:
    """Its recall swings with each round's number of attackers, so the last round alone can mislead."""
    scored = [line for line in folder.rounds() if line["round"] >= start and line["recall"]]
    if recalls := [line["recall"][source] for line in scored if line["recall"][source] is not None]:
        console.print(
            f"Recall of {class_name(source, folder.about.get('classes'))}, the victim: {recalls[-1]:.4f} at "
            f"the end; under attack, mean {statistics.mean(recalls):.4f} and lowest {min(recalls):.4f}"
        )


def print_bans(folder: RunFolder) -> None:
    classes, banned = folder.about.get("classes"), folder.summary()["banned"]
    flips = {
        update["client"]: update.get("flip")
        for line in folder.rounds()
        for update in line["updates"]
        if update["verdict"] == Outcome.BANNED and update["client"] in banned
    }
    by_charge, by_operator = defaultdict(list), in_force(read_decisions(folder), Action.BAN)
    for client in sorted(banned, key=lambda name: (len(name), name)):
        if client in by_operator:
            console.print(f"{client} is {by_operator[client].reason}")
            continue
        flip = flips.get(client)
        charge = (
            "flipping {} to {}".format(*(class_name(c, classes) for c in flip)) if flip else "forged updates"
        )
        by_charge[charge].append(client)
    for charge, clients in by_charge.items():
        console.print(f"Banned for {charge}: {', '.join(clients)}")
