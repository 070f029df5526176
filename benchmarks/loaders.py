"""Times each data loader, cold and cached, on small and large inputs.

python benchmarks/loaders.py [--fashion-mnist DIR] [--cifar10 DIR] [--lfw DIR]
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from PIL import Image

from fedcouple.config import Data
from fedcouple.locations import CACHE_VARIABLE
from fedcouple.tasks import public
from fedcouple.tasks.loading import load_task

CLASSES = 10
COLUMNS = 20
CACHED_REPEATS = 3


class Row(NamedTuple):
    loader: str
    examples: int
    cold_seconds: float
    cached_seconds: float


def measure_loaders(public_paths: Mapping[str, str] | None = None) -> list[Row]:
    """A row for digits, for each public set that has a path, and for generated files of each format."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.dict(os.environ, {CACHE_VARIABLE: f"{scratch}/cache"}),
    ):
        cases = [
            (name, Data(name=name, path=path))
            for name, path in {"digits": None, **(public_paths or {})}.items()
        ]
        cases += [(loader, Data(path=str(path))) for loader, path in _generated(Path(scratch))]
        return [_measure(loader, data) for loader, data in cases]


def _measure(loader: str, data: Data) -> Row:
    seconds = []
    for _ in range(1 + CACHED_REPEATS):
        start = time.perf_counter()
        task = load_task(data)
        seconds.append(time.perf_counter() - start)
    return Row(loader, len(task.train) + len(task.test), seconds[0], float(np.median(seconds[1:])))


def _generated(folder: Path) -> Iterator[tuple[str, Path]]:
    generator = np.random.default_rng(0)
    for count in (1_000, 100_000):
        table = np.column_stack([generator.normal(size=(count, COLUMNS)), np.arange(count) % CLASSES])
        header = ",".join([*(f"x{column}" for column in range(COLUMNS)), "label"])
        file = folder / f"{count}.csv"
        np.savetxt(file, table, "%.6g", ",", header=header, comments="")
        yield f"CSV, {COLUMNS} columns", file
    for count in (1_000, 100_000):
        file = folder / f"{count}.npz"
        np.savez(file, x=generator.integers(0, 256, (count, 28, 28), np.uint8), y=np.arange(count) % CLASSES)
        yield ".npz, 28×28 images", file
    for count in (200, 5_000):
        for number in range(count):
            file = folder / f"{count}-images" / str(number % CLASSES) / f"{number}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(0, 256, (12, 16, 3), np.uint8)).resize((320, 240)).save(file)
        yield "Class folders, 320×240 JPEG", folder / f"{count}-images"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in public.SETS:
        parser.add_argument(f"--{name}", dest=name, metavar="DIR")
    paths = {name: path for name, path in vars(parser.parse_args()).items() if path}
    print("| Loader | Examples | Cold (s) | Cached (s) |\n|---|--:|--:|--:|")
    for row in measure_loaders(paths):
        print(f"| {row.loader} | {row.examples:,} | {row.cold_seconds:.2f} | {row.cached_seconds:.3f} |")


if __name__ == "__main__":
    main()
