"""Lists of lengths or batch sizes, as the driver writes them."""

from dnnbackend.driver.flags import Given
from dnnbackend.runtime.spec import Shape

LIST_LIMIT = 1 << 20  # bounds memory use: parsing expands a list to its full length


def read_list(given: Given, long: str, count: int) -> Shape:
    """A list flag's value, extended to `count` entries by repeating the last one."""
    entries: Shape = given[long]
    if count > LIST_LIMIT:
        raise given.error(long, f"it would expand to more than {LIST_LIMIT:,} entries")
    if not 0 < len(entries) <= count:
        raise given.error(long, f"give 1 to {count} entries, not {len(entries)}")
    return entries + entries[-1:] * (count - len(entries))


def write_list(entries: Shape) -> Shape:
    """The inverse of `read_list`: drops the repeats of the last entry."""
    end = len(entries)
    while end > 1 and entries[end - 2] == entries[-1]:
        end -= 1
    return entries[:end]


def unless_full(lengths: Shape | None, steps: int) -> Shape | None:
    """`lengths`, or None if every sequence has all `steps`."""
    return lengths if lengths and min(lengths) < steps else None
