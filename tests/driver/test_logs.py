"""Logs, as people save them."""

import gzip
import io
import tracemalloc

import pytest

from dnnbackend.driver import parse_command
from dnnbackend.driver.logs import LINE_LIMIT, Workload

COMMAND = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -m conv -F 1"
PLAIN_COMMAND = f"MIOpenDriver {COMMAND}"
LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver "
LOG = f"epoch 1\n{LOGGED}{COMMAND}\nloss 0.3\n"


def read(text):
    workload = Workload()
    workload.read("log", io.StringIO(text, newline=None))
    return workload


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        COMMAND,
        f"$ dnnbackend {COMMAND}",
        f"[rank3]: 03:04:05 1407 MIOpen(HIP)[  12.345]: Command [f] MIOpenDriver {COMMAND}",
        f'"C:\\Program Files\\AMD\\MIOpenDriver.exe" {COMMAND}\r\n',
        f'  "./bin/MIOpenDriver {COMMAND}",',
        f'7,"MIOpenDriver {COMMAND}",0.25',
        f"\u201cMIOpenDriver {COMMAND}\u201d".replace(" -n ", " \u2013n\xa0"),
        f"MIOpenDriver {COMMAND} -m 'conv' --in_layout \"\"",
        "MIOpenDriver " + COMMAND.replace(" -H", " \\\r\n  -H").replace(" -k", " \\\n\t-k"),
        "MIOpenDriver.exe " + COMMAND.replace(" -H", " ^\r\n -H"),
        f"\x1b[1;32mMIOpenDriver\x1b[0m {COMMAND}\x1b[m\x1b[K",
        f" 10%|#  | 1/10\r{LOGGED}{COMMAND}",
        f"MIOpenDriver {COMMAND} --in_d 0 --fil_d 0 --conv_stride_d 0 --dilation_d 0 -# 0",
        f"MIOpenDriver {COMMAND} > out.txt 2>&1",
        f"MIOpenDriver {COMMAND} |tee out.txt",
        f"MIOpenDriver {COMMAND} -\\! 0 -\\$ 0\t#as MIOpenDriver has it",
        f'{{"log":"{LOGGED}{COMMAND}\\n","stream":"stderr"}}',
        f"- `{COMMAND}`",
        f"**./bin/MIOpenDriver {COMMAND}**",
        f"1. **`MIOpenDriver {COMMAND}`**: the stem",
        f"__MIOpenDriver {COMMAND} --in_layout NCHW__",
        f"*{COMMAND}*",
        f"**MIOpenDriver** {COMMAND}",
        *(COMMAND.replace("-c 4", f"{mark}-c 4{mark}") for mark in ("**", "`", '"')),
        COMMAND.replace("-c 4", "-c **4**"),
        "**MIOpenDriver " + COMMAND.replace("conv", "conv**", 1),
        PLAIN_COMMAND.replace(" -H", " \\\n> -H"),
        PLAIN_COMMAND.replace(" -H", " > out.txt 2>&1 -H"),
        f"out=$({PLAIN_COMMAND})",
        *(f"{start} {PLAIN_COMMAND}" for start in ("(venv) host:~ #", "host ~ #", "| # 1 |")),
        f"ROCM_PATH=C:\\Program Files\\AMD\\\n{COMMAND}",
        f" 10%| # | 1/10 {LOGGED}{COMMAND}",
        f"I ran `{PLAIN_COMMAND}` and it was slow",
        "MIOpenDriver " + COMMAND.replace("conv", '"conv"', 1),
        f"make MIOpenDriver && /opt/MIOpenDriver/bin/MIOpenDriver {COMMAND}",
        f"make MIOpenDriver ARCH=gfx942\n{COMMAND}",
        f"srun -n 1 .venv/bin/dnnbackend {COMMAND}",
        f"$(which MIOpenDriver) {COMMAND}",
        f'"$1" {COMMAND}',
        f"12. {COMMAND}",
        COMMAND.replace(" ", " \\\n  ", 1),
        f"make -j 8\nconvert -resize 50 a.png\n  -n 3\n{COMMAND}\n-- done --\ncat -n log",
        f"MIOpenDriver {COMMAND}  # the stem; MIOpenDriver is slow here",
        f"# MIOpenDriver pool\nBuilding MIOpenDriver with clang\nconv is slow\n{LOG}",
    ],
)
def test_spellings(text):
    workload = read(text)
    assert workload.bad_lines == []
    assert [entry.job for entry in workload.entries] == list(parse_command(COMMAND).jobs)


@pytest.mark.parametrize(
    "data",
    [
        *(LOG.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        COMMAND.encode("utf-8-sig"),
        b"caf\xe9 \xff\0\n" + LOG.encode(),
        gzip.compress(LOG.encode()),
    ],
    ids=range(7),
)
def test_encodings(cli, tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    ran = cli("replay log --dry-run --json")
    assert (ran.status, ran.json["commands"]) == (0, 1)


def test_repeats_merge_and_only_calls_count():
    find = LOGGED.replace("LogCmd", "LogCmdFind")
    rnn = "MIOpen(HIP): Command [LogCmdRNN] ./bin/MIOpenDriver rnn"
    lines = [f"MIOpenDriver {COMMAND}", find + COMMAND, LOG, f"{LOGGED}{COMMAND} -t 1 -S 0"]
    workload = read("\n".join([*lines, f"{rnn} -F 2", "rnn -F 2", f"{rnn} -F 4"]))
    assert [(entry.line, entry.calls) for entry in workload.entries] == [(1, 2), (8, 1)]


def test_bad_lines_are_placed_and_the_rest_is_read():
    too_long = "MIOpenDriver conv" + " -n 1" * LINE_LIMIT
    continued = "MIOpenDriver conv \\\n" + "-n 1 \\\n" * LINE_LIMIT
    lines = [
        "MIOpenDriver conv \\\n -n x",
        too_long,
        f"{COMMAND} MIOpenDriver pool",
        f"{LOGGED}???",
    ]
    workload = read("\n".join([*lines, "MIOpenDriver conv -n $(touch x)", continued, LOG]))
    assert [bad.line for bad in workload.bad_lines] == [1, 3, 4, 5, 6, 7]
    assert f"{LINE_LIMIT:,}" in workload.bad_lines[1].reason
    assert workload.commands == 1


@pytest.mark.parametrize(
    ("text", "line", "reason"),
    [
        ("cnov -n 2 -c 4", 1, "did you mean 'conv'"),
        ("convfp61 -n 2", 1, "no operation 'convfp61'"),
        (f"bash -c '{PLAIN_COMMAND}; lrn -n 2'", 1, "several commands"),
        (f"- `{COMMAND}` and `lrn -n 2`", 1, "several commands"),
        (f"{LOGGED}{COMMAND}\n{PLAIN_COMMAND} {LOGGED}{COMMAND}", 2, "several commands"),
        (f"{LOGGED}{COMMAND}\n{COMMAND} {LOGGED}{COMMAND}", 2, "several commands"),
        (f"{COMMAND}\n  -p 1 -q 1", 2, "end it with a backslash"),
        *(
            (f"{PLAIN_COMMAND}\n{rest}", 2, "end it with a backslash")
            for rest in ("-p 1 2>&1 | tee log", "> -p 1", "[rank0]: -p 1", '  "-p 1")', "-p 1` is")
        ),
        (f"{PLAIN_COMMAND} \\\n# -p 1 \\\n  -q 1", 3, "end it with a backslash"),
        ("./bin/MIOpenDriver  -n 2 -c 4", 1, "no operation '-n'"),
        ("./bin/MIOpenDriver {op} -n 2", 1, "no operation '{op}'"),
        (f"run {COMMAND}", 1, "looks like a command"),
        (f"| {COMMAND} | 3 ms |", 1, "looks like a command"),
        ("MIOpenDriver conv -n 2* -c 4", 1, "cannot be '2*'"),
        (LOGGED, 1, "cut short"),
        (f"{LOGGED}convfp16 -n 2 -c 4 -H 6", 1, "cut short"),
        (f"{LOGGED}lrn -A 0.001 -B 0.75 -F 1 -H 8", 1, "cut short"),
        (f"{LOGGED}CBAInfer -F 4 -n 2 -c 8 -H 9 -W 9", 1, "cut short"),
    ],
)
def test_a_damaged_command_is_not_taken_for_other_output(text, line, reason):
    [bad] = read(text).bad_lines
    assert bad.line == line
    assert reason in bad.reason


@pytest.mark.parametrize("line", ["pool", "dnnbackend bnormfp16", "- `lrn`", "conv  # defaults"])
def test_a_name_without_flags_gets_a_note(cli, tmp_path, line):
    (tmp_path / "list").write_text(f"conv is slow\n{COMMAND}\n{line}\n")
    ran = cli("replay list --dry-run --json")
    assert (ran.status, ran.json["commands"]) == (0, 1)
    assert "list:3" in ran.err
    assert "give it a flag" in ran.err


def test_a_list_names_its_operations_outside_the_interface():
    assert read(f"dropout -n 2 -c 8\n{COMMAND}").outside == {"dropout": 1}


def test_memory_does_not_grow_with_repeats():
    def peak(count):
        text = io.StringIO("".join(f"[{n}] {LOGGED}{COMMAND} # {n}\n" for n in range(count)))
        tracemalloc.start()
        try:
            Workload().read("log", text)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10_000) < peak(10) + 50_000


@pytest.mark.parametrize(
    "line",
    [
        "- `MIOpenDriver bnorm` for float32",
        "- `MIOpenDriver bnormfp16`",
        '"MIOpenDriver bnorm" is the one to use',
        "**MIOpenDriver conv** runs convolutions",
        "MIOpenDriver conv is slow with -F 2",
        "MIOpenDriver conv - the forward pass",
        "Then try MIOpenDriver pool",
        "MIOpenDriver softmax does not matter here",
        "$ ./bin/MIOpenDriver rnn --help",
        "MIOpenDriver conv -h",
        "Use `MIOpenDriver conv -t 1` for timing",
        "Run MIOpenDriver conv with -F 1",
        "The MIOpenDriver conv -F 1 path is slow.",
        f"## `{PLAIN_COMMAND}`",
        f"# {COMMAND}",
        '{"cmd": ["./bin/MIOpenDriver", "conv", "-n", "8"]}',
        f"# {LOGGED}{COMMAND}",
        f"true # {PLAIN_COMMAND}",
        f"REM MIOpenDriver.exe {COMMAND}",
    ],
)
def test_prose_and_help_are_neither_commands_nor_bad_lines(line):
    workload = read(line)
    assert (workload.entries, workload.bad_lines, workload.outside) == ([], [], {})
    assert list(workload.notes.values()) == ["log:1"]


@pytest.mark.parametrize(
    "line",
    ["MIOpenDriver ctc", "me@host:~$ bin/MIOpenDriver ctc > out.txt", "time MIOpenDriver ctc -t 1"],
)
def test_a_command_may_have_no_sizes(line):
    workload = read(line)
    assert [entry.job for entry in workload.entries] == list(parse_command("ctc").jobs)
    assert "default sizes" in "".join(workload.notes)


OUTPUT = "PRNG seed: 12345678\nForward Convolution Verifies OK\n"
PLAIN, STARTED = f"MIOpenDriver {COMMAND}\n", f"$ ./bin/MIOpenDriver {COMMAND}\n"


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (STARTED + PLAIN + OUTPUT, 1),
        (PLAIN + PLAIN + OUTPUT, 1),
        (PLAIN + PLAIN + "\n" + OUTPUT, 1),
        (f"Running: {PLAIN}{PLAIN}{OUTPUT}", 1),
        *((start + PLAIN + PLAIN, 1) for start in ("\u276f ", "$ LEVEL=1 ")),
        (f" 20%|#  | 1/5 [00:01]dnnbackend: {PLAIN}dnnbackend: {PLAIN}", 2),
        (f"A=0 B=3 {PLAIN}A=0 {PLAIN}", 2),
        (f"+ CMD='{PLAIN_COMMAND}'\n+ echo {PLAIN}{PLAIN}+ {PLAIN}{PLAIN}{OUTPUT}", 1),
        (f"echo {PLAIN}{PLAIN}{PLAIN}", 2),
        (f"9.5 s: {PLAIN}10.5 s: {PLAIN}", 2),
        (f"12:00 + {PLAIN}12:01 a warning\n12:02 {PLAIN}", 1),
        ((STARTED + PLAIN + OUTPUT) * 3, 3),
        (f'echo "{PLAIN.strip()}"\n' + STARTED, 1),
        (f"MIOpenDriver {COMMAND} -i 2 -V 0\n{OUTPUT}{LOG}{LOG}", 2),
        ((PLAIN + OUTPUT) * 2, 2),
        (PLAIN * 3, 3),
        (STARTED * 2, 2),
    ],
)
def test_an_echo_is_not_another_call_but_a_repeat_is(text, calls):
    assert [entry.calls for entry in read(text).entries] == [calls]


def test_a_fusion_that_rocm_7_logs_without_a_name():
    flags = "-J 6 -n 2 -c 4 -H 8 -W 8 -k 4 -y 3 -x 3 -p 0 -q 0 -u 1 -v 1 -l 1 -j 1 -g 1"
    [entry] = read(f"{LOGGED} {flags}").entries
    assert (entry.job,) == parse_command(f"CBAInfer {flags}").jobs
