"""Lists of lengths or batch sizes, as the driver writes them."""

import itertools

from dnnbackend.driver.flags import Given
from dnnbackend.runtime.spec import Shape

LIST_LIMIT = 1 << 20  # reading a command spells out each sample's length


def read_list(given: Given, long: str, count: int) -> Shape:
    """The last entry repeats."""
    entries: Shape = given[long]
    if count > LIST_LIMIT:
        raise given.error(long, f"it would stand for more than {LIST_LIMIT:,} entries")
    if not 0 < len(entries) <= count:
        raise given.error(long, f"give 1 to {count} entries, not {len(entries)}")
    return entries + entries[-1:] * (count - len(entries))


def write_list(entries: Shape) -> Shape:
    repeats = len(list(itertools.takewhile(entries[-1].__eq__, reversed(entries))))
    return entries[: len(entries) - repeats + 1]


def unless_full(lengths: Shape | None, steps: int) -> Shape | None:
    return lengths if lengths and min(lengths) < steps else None
