"""Checks and times the layers of real networks beside PyTorch, and prints the worst first.

python -m benchmarks.sweep [--backend NAME] [--only classic|modern] [-k REGEX] [--out FOLDER]

It exits with 1 when an answer is wrong or a target is missed.
"""

import sys

from benchmarks.side_by_side import options
from benchmarks.sweep import command, report
from benchmarks.sweep.entries import entries, for_the_cpu
from benchmarks.sweep.modern_networks import modern_entries
from benchmarks.sweep.networks import NETWORKS


def main(arguments: list[str] | None = None) -> int:
    parser = command.parser_for("sweep", __doc__, timeout=30)
    add = parser.add_argument
    add(
        "--only", choices=["classic", "modern"], help="modern is softmax, norms, attention and such"
    )
    add("--seed", type=int, help="only the modern layers, at other sizes that it draws")
    add("--algorithms", type=options.positive, metavar="N", help="also try our first N runners")
    add("--algorithms-like", type=options.pattern, metavar="REGEX", help="and those that match")
    args = parser.parse_args(arguments)
    if args.seed is not None and args.only == "classic":
        parser.error("--seed draws sizes only for the modern layers")
    classic = entries(NETWORKS) if args.only != "modern" and args.seed is None else []
    modern = modern_entries(args.seed) if args.only != "classic" else []
    chosen, summary = classic + modern, report.sweep
    if options.backend_to_time(parser, args).device.is_host:
        chosen, summary = for_the_cpu(chosen), report.cpu_sweep
    return command.run("sweep", parser, args, chosen, summary, report.FLOOR)


if __name__ == "__main__":
    sys.exit(main())
