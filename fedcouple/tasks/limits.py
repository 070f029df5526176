"""How much data fedcouple takes. Each limit is checked before the work that it bounds."""

from fedcouple.errors import FedcoupleError

MAX_CLASSES = 10_000
MAX_CATEGORIES = 100  # of a table's column; rarer values get no feature
MAX_CSV_BYTES = 2**29
MAX_CSV_CELLS = 50_000_000
MAX_FILES = 1_000_000
MAX_PIXELS = 80_000_000  # in one image file
MAX_DECODED_BYTES = 2**32


def within(limit: int, count: int, what: str, where: object) -> None:
    if count > limit:
        raise FedcoupleError(f"{where}: {count:,} {what} exceed the limit of {limit:,}")
