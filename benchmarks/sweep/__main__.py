"""Checks and times the layers of real networks beside PyTorch, and prints the worst first.

python -m benchmarks.sweep [--backend NAME] [-k REGEX] [--out FOLDER]

It exits with 1 when an answer is wrong or a target is missed.
"""

import sys

from benchmarks.side_by_side import options
from benchmarks.sweep import command, report
from benchmarks.sweep.entries import entries
from benchmarks.sweep.networks import NETWORKS


def main(arguments: list[str] | None = None) -> int:
    parser = command.parser_for("sweep", __doc__, timeout=30)
    add = parser.add_argument
    add("--algorithms", type=options.positive, metavar="N", help="also try our first N runners")
    add("--algorithms-like", type=options.pattern, metavar="REGEX", help="and those that match")
    args = parser.parse_args(arguments)
    return command.run("sweep", parser, args, entries(NETWORKS), report.sweep, report.FLOOR)


if __name__ == "__main__":
    sys.exit(main())
