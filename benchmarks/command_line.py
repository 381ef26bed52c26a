"""Checks the command line's speed and memory targets, and exits with 1 if one is missed.

python benchmarks/command_line.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LINES, DISTINCT = 1_000_000, 1000
LOG_SECONDS, ANSWER_SECONDS, GROWTH_MIB = 10, 0.5, 5

LARGE_PROBLEMS = [
    "convfp16 -n 128 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1",
    "bnorm -n 128 -c 64 -H 56 -W 56 -m 1 -F 1",
    "pool -W 32x64x112x112 -p 1 -q 1 -u 2 -v 2",
]


def run(*words: str) -> tuple[float, float]:
    """The seconds and the peak MiB of one command."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "dnnbackend", *words],
        stdout=subprocess.DEVNULL,
        env={**os.environ, "DNNBACKEND_BACKEND": "reference"},
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"dnnbackend {' '.join(words)} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def read_log(lines: int) -> tuple[float, float]:
    """Measures a dry run of a log in which every line is a command, and no two are identical."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.log")
        with path.open("w") as log:
            log.writelines(
                f"[rank{n % 8}] MIOpen(HIP)[{n / 1000:8.3f}]: Command [LogCmdConvolution] "
                f"./bin/MIOpenDriver convfp16 -n 32 -c 64 -H 56 -W 56 -k {n % DISTINCT + 1} "
                "-y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 -m conv -g 1 -F 1 -t 1\n"
                for n in range(lines)
            )
        return run("replay", "--dry-run", str(path))


def main() -> int:
    read_log(1)  # the first run may compile the sources
    (_, short_mib), (seconds, long_mib) = read_log(DISTINCT), read_log(LINES)
    targets = [
        (f"reading {LINES:,} lines", seconds, LOG_SECONDS, "s"),
        (f"its memory beyond that of {DISTINCT:,} lines", long_mib - short_mib, GROWTH_MIB, "MiB"),
    ]
    for words in "--help", "conv --help", "info":
        best = min(run(*words.split())[0] for _ in range(5))
        targets.append((words, best, ANSWER_SECONDS, "s"))
    for name, value, limit, unit in targets:
        print(f"{name}: {value:.2f} {unit} ({'under' if value < limit else 'OVER'} {limit})")
    for command in LARGE_PROBLEMS:
        seconds, mib = run(*command.split(), "-t", "0", "-w", "0")
        print(f"running and verifying {command}: {seconds:.1f} s, {mib:,.0f} MiB")
    return int(any(value >= limit for _, value, limit, _ in targets))


if __name__ == "__main__":
    sys.exit(main())
