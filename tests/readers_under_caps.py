"""Feeds one reader seeded odd input, under caps on time and memory.

The caps are far above any sound run: they catch a cost that grows faster than the input. It prints
how often the rarer outcome came, of a result and a refusal.
"""

import collections
import contextlib
import io
import json
import os
import resource
import signal
import sys
import warnings
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend.cli import main as command_line
from dnnbackend.driver.logs import Workload
from dnnbackend.driver.parsing import BASES

CPU_SECONDS, MEMORY_BYTES = 10, 2 << 30
EXPORT = json.loads((Path(__file__).parent / "data/tuning-export-v1.json").read_text())
outcomes = collections.Counter()


def texts(pieces, most):
    """Pieces in a row, with a few of them repeated until they are `most` characters long."""
    piece = st.sampled_from(pieces) | st.sampled_from(pieces) | st.text(max_size=3)
    run = st.lists(piece, min_size=1, max_size=3).map("".join)
    long_run = run.map(lambda text: text * (most // (len(text) + 1)))
    short = st.lists(piece, max_size=12).map("".join)
    return st.tuples(short, st.just("") | long_run, short).map("".join)


def commands():
    numbers = st.sampled_from(
        ["0", "1", "2", "3", "-1", "1048576", "2147483647", "1e308", "9" * 30]
    )
    others = st.sampled_from(["2x3x8x8", "1,2", "NHWC", "same", "trans", "lstm", "$N", ""])

    def with_flags(base):
        flag = st.tuples(st.sampled_from(sorted(BASES[base].by_spelling)), numbers | others)
        return st.lists(flag.map(" ".join), max_size=6).map(lambda each: " ".join([base, *each]))

    return st.sampled_from(sorted(BASES)).flatmap(with_flags)


LOG_PIECES = [
    *("MIOpenDriver ", "./bin/", "Command [f] ", "dnnbackend ", "conv ", "pool ", "cnov ", "echo "),
    *("-n 2 ", "-c ", "-W 8 ", "--help ", "N=2", "N=$N$N", "a=", "$N ", "${N}", "$(", "$", "%N%"),
    *("for x in ", "if ", "; do ", "; done", "f() {", "read ", "export ", "**", "*a ", " _a"),
    *("then ", "{ ", "}", "(", ")", " && ", " > a", "<<EOF", "N+=", "local ", "time ", '"$N"'),
    *("\\\n", "\x1b[", "\x1b]", *"_`\"'\\\n \t#;|&-1a"),
]
LOG_LINES = (
    texts(LOG_PIECES, 60_000) | commands() | commands().map("Command [f] MIOpenDriver ".__add__)
)


def log(lines):
    workload = Workload()
    workload.read("log", io.StringIO("\n".join(lines), newline=None))
    assert all(entry.calls > 0 for entry in workload.entries)
    outcomes["read" if workload.entries else "refused"] += 1


CONFIG_PIECES = [
    *("a.", '"a".', " = ", " #", '"""', "'''", "0x", "e9", "$HOME", "${", "MiB", "true", "find"),
    *"[]{}a, \n#'\"\\9f._~\0",
]
KEYS = st.sampled_from([f"{name} = " for name in dnn.Config.__annotations__] + ["", "["])
CONFIG_LINES = st.tuples(KEYS, texts(CONFIG_PIECES, 300_000) | st.just("none")).map("".join)


def configuration(lines):
    Path("dnnbackend.toml").write_text("\n".join(lines))
    try:
        dnn.Config.load()
        outcomes["read"] += 1
    except dnn.ConfigError:
        outcomes["refused"] += 1


ODD_JSON = st.sampled_from(
    [
        *("null", "true", "-1", "1e999", "NaN", "1e308", "9" * 400, "9" * 5000, "[]", "{}", "2"),
        *('"\\ud800"', '"\\u001b[2J"', json.dumps("x" * 2_000_000), json.dumps([[]] * 300_000)),
        *("[" * depth + "]" * depth for depth in (20, 400, 900, 100_000)),
        *('{"a":' * depth + "1" + "}" * depth for depth in (20, 400, 900)),
    ]
)
PLACES = [
    *([name] for name in ("format", "version", "records")),
    *(["records", 0, name] for name in (*EXPORT["records"][0], "cut_short_at")),
    *(["records", 0, "key", name] for name in EXPORT["records"][0]["key"]),
    *(["records", 0, "results", 0, name] for name in ("algorithm", "time", "scratch_bytes")),
]


def export(change):
    """What is imported can be read back, listed and exported again."""
    (*parents, last), value = change
    part = document = json.loads(json.dumps(EXPORT))
    for name in parents:
        part = part[name]
    part[last] = "<odd>"
    Path("export.json").write_text(json.dumps(document).replace('"<odd>"', value))
    (store := dnn.TuningStore("store")).clear()
    try:
        count = store.import_from("export.json")
    except dnn.InvalidArgumentError:
        assert store.records() == []
        outcomes["refused"] += 1
        return
    assert len(dnn.TuningStore("store").records()) == store.export_to("again.json") == count
    with contextlib.redirect_stdout(io.StringIO()):
        assert command_line(["tuning", "list"]) == command_line(["tuning", "list", "--json"]) == 0
    outcomes["read"] += 1


READERS = {
    "log": (log, st.lists(LOG_LINES, min_size=1, max_size=3)),
    "configuration": (configuration, st.lists(CONFIG_LINES, min_size=1, max_size=2)),
    "export": (export, st.tuples(st.sampled_from(PLACES), ODD_JSON)),
}


def too_slow(*_):
    raise TimeoutError(f"one input took over {CPU_SECONDS} s of CPU time")


def main(reader, examples, folder):
    os.chdir(folder)
    os.environ["DNNBACKEND_TUNING_DIR"] = "store"
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGVTALRM, too_slow)
    read, inputs = READERS[reader]

    @settings(
        max_examples=int(examples),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(inputs)
    def gives_a_result_or_our_error(drawn):
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            read(drawn)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    gives_a_result_or_our_error()
    print(min(outcomes["read"], outcomes["refused"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
