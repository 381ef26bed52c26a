"""Plain text for the terminal. Control characters are escaped, since text may come from a log."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence


def visible(text: str) -> str:
    """The text on one line, with unprintable characters escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _lines(text: str) -> str:
    return "\n".join(map(visible, text.split("\n")))


def say(text: str = "") -> None:
    print(f"{_lines(text)}\n", end="", flush=True)  # one write, so that ranks' lines do not mix


def complain(text: str) -> None:
    print(f"dnnbackend: {_lines(text)}", file=sys.stderr)


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = "") -> str:
    """Aligned columns. No row is wrapped or cut, so that a command in one can be copied."""
    cells = [[visible(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def line(row: list[str]) -> str:
        aligned = (
            c.rjust(widths[i]) if i in right else c.ljust(widths[i]) for i, c in enumerate(row)
        )
        return (indent + "  ".join(aligned)).rstrip()

    return "\n".join(map(line, cells))


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def figure(value: float) -> str:
    """Three significant digits, or the whole integer part if that is longer."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{figure(seconds * scale)} {unit}"


def size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{figure(nbytes / 1024**power)} {' KMGT'[power]}iB" if power else f"{nbytes} B"


@contextlib.contextmanager
def progress(title: str, total: int, is_shown: bool = True) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. The bar appears only on a terminal."""
    if not (is_shown and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich import console
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(
        *columns,
        console=console.Console(stderr=True, markup=False, highlight=False, soft_wrap=True),
        transient=True,
        auto_refresh=False,  # a thread that redraws would disturb the timing
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(visible(title), total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)
