"""The same commands in AMD's MIOpenDriver, whose library logs each tensor that it is given."""

import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dnnbackend.driver import format_command, parse_command
from dnnbackend.driver.logs import Workload
from dnnbackend.driver.parsing import BASES, is_base
from tests.rocm.helpers import need_opencl_convolutions

pytestmark = [
    pytest.mark.backend("rocm"),
    pytest.mark.skipif(not shutil.which("MIOpenDriver"), reason="MIOpenDriver is not on PATH"),
]

IMAGE = "-n 2 -c 4 -H 7 -W 10"
NHWC = "-I NHWC -f NHWC -O NHWC"
COMMANDS = [
    "conv -n 1",
    f"conv {IMAGE} -k 8 -p 1 -q 2 -u 2 -v 3",
    f"conv {IMAGE} -k 8 -y 2 -x 4 -l 3 -j 2",
    f"conv {IMAGE} -k 6 -g 2 {NHWC}",
    f"conv {IMAGE} -k 8 -z same -u 2 -v 2 -y 4",
    f"conv {IMAGE} -k 8 -z same -l 2 -p 1",
    f"conv {IMAGE} -k 8 -z valid -p 3",
    f"conv {IMAGE} -k 6 -g 2 -m trans -u 2 -v 3 -Y 1 -X 2 -p 1",
    f"conv {IMAGE} -k 8 -_ 3 -! 5 -@ 2 -$ 1 -# 2 -^ 2",
    f"convfp16 {IMAGE} --out_channels 8 --fil_h 1 --fil_w 5 --pad_w 2",
    f"convbfp16 {IMAGE} -k 8 -g 4",
    f"convint8 {IMAGE} -k 8 -y 1 -x 1",
    "bnorm -F 1 -n 2",
    f"bnorm {IMAGE} -m 1 -F 1 -r 1",
    f"bnorm {IMAGE} -m 0 -F 2 -r 1",
    f"bnorm {IMAGE} -m 1 -D 3 -F 2 -r 1",
    f"bnormfp16 {IMAGE} -m 1 -F 0 -b 1 -s 1",
    "pool -W 2x3x9x12 -y 2 -x 4 -u 3 -v 2 -p 1 -F 1",
    "pool -W 2x3x9x12 -z same -u 2 -v 4 -F 1",
    "pool -W 2x3x9x12 -z valid -u 2 -p 1 -F 1",
    "pool -W 1x2x6x7x8 -m avg_in -Z 2 -s 2 -o 1 -F 1",
    "poolfp16 -W 2x3x8x8,NHWC -m avg -F 1",
    f"lrn {IMAGE} -m cross -N 3 -F 1",
    "lrn -n 1 -F 1",
    f"activ {IMAGE} -m 6 -A 2 -B 0.5 -G 2",
    "activfp16 -n 1 -m 2 -F 1",
    "rnn -F 1",
    "rnn -n 3,3,1 -k 4 -W 5 -H 6 -l 2 -b 1 -m lstm -r 1",
    "rnn -n 2 -k 2 -W 6 -H 6 -l 2 -m gru -p 1 -c 1 -F 1",
    "rnn_seq -n 3 -k 4 -K 4,2,1 -I 2 -W 5 -H 6 -F 1",
    "ctc",
    "ctc -n 3 -c 6 -b 6 -k 9,12,8 -l 2,3",
    "softmax -n 2",
    f"softmaxfp16 {IMAGE} -a 2 -F 2",
    "layernorm -N 2",
    "layernormfp16 -N 2 -C 3 -D 2 -H 4 -W 5 -o 4 -m 1 -F 1",
    "layernorm -N 2 -C 0 -H 0 -W 5 -o 1 -m 1 -F 1",
    "layernorm -X 2x3x4x5",
    "layernormbfp16 -X 2x3x5 -o 2 -m 1",
    "t5layernorm -X 2x3x5 -F 1",
    "groupnorm -n 8 -W 1",
    "groupnormfp16 -n 16 -c 4 -D 0 -H 3 -W 5 -g 2 -m 1",
    "groupnormbfp16 -n 8 -H 0",
    "reduce -D 2,3,4",
    "reducefp64 -D 5,7 -R 1 -O 5",
]

# What MIOpen's log calls each operand.
DESCRIPTORS = {
    "convolution": {"x": "xDesc", "w": "wDesc", "y": "yDesc"},
    "batch_norm": {"x": "xDesc", "scale": "scaleDesc"},
    "pooling": {"x": "xDesc", "y": "yDesc"},
    "lrn": {"x": "xDesc", "y": "yDesc"},
    "activation": {"x": "xDesc", "y": "yDesc"},
    "rnn": {"h0": "hx?Desc"},
    "ctc": {"logits": "probsDesc", "gradient": "gradientsDesc"},
    "softmax": {"y": "yDesc"},
    "layer_norm": {"x": "xDesc", "scale": "weightDesc"},
    "group_norm": {"x": "xDesc", "scale": "weightDesc"},
    "reduce": {"x": "aDesc"},
}


def driver(words, folder, **variables):
    environment = {**os.environ, "MIOPEN_USER_DB_PATH": str(folder), **variables}
    result = subprocess.run(
        ["MIOpenDriver", *words], env=environment, cwd=folder, capture_output=True, text=True
    )
    return result.stdout + result.stderr


def need_fusions(folder):
    if "CBAInfer" not in driver(["-h"], folder):
        pytest.skip("the driver of ROCm 6.4 has no fusions")


def logged_shapes(log, descriptor):
    found = re.findall(rf"\b{descriptor} = \{{([0-9, ]+)\}}", log)
    return {tuple(map(int, sizes.split(","))) for sizes in found}


@pytest.mark.parametrize("command", COMMANDS)
def test_shapes_agree_and_its_log_replays(cli, tmp_path, command):
    words = [*command.split(), "-i", "1", "-V", "0"]
    words += ["-F", "1", "-S", "0"] * command.startswith("conv")
    log = driver(words, tmp_path, MIOPEN_ENABLE_LOGGING="1", MIOPEN_ENABLE_LOGGING_CMD="1")
    if "Long Name: time Not Found" in log:
        pytest.skip("in ROCm 7.2 the driver's rnn reads a flag that it never declared")
    if command.startswith("layernorm") and re.search("Input Flag: [NX] Not Found", log):
        pytest.skip("ROCm 6.4 takes layernorm's sizes in -X, and ROCm 7.2 in a flag each")
    jobs = parse_command(words).jobs
    problem = jobs[0].problem
    for name, descriptor in DESCRIPTORS[problem.FAMILY].items():
        if "trans" in words:
            name = {"x": "y", "y": "x"}.get(name, name)
        if name not in problem.operands and problem.FAMILY in ("layer_norm", "group_norm"):
            continue
        shape = getattr(problem, name).shape
        if name == "scale" and problem.FAMILY == "batch_norm":
            shape = (1, *shape, *[1] * (problem.x.rank - 1 - len(shape)))
        assert shape in logged_shapes(log, descriptor), name
    if words[0] == "rnn_seq":
        for steps, batch, size in problem.x.shape, problem.y.shape:
            assert f"lens{{{batch}, {steps}, {size} }}" in log
    elif words[0] == "rnn":  # its weights are logged as a matrix
        weights = logged_shapes(log, "tensorDesc") | logged_shapes(log, "wDesc")
        assert problem.params.size in {shape[0] * shape[-1] for shape in weights}

    (tmp_path / "log").write_text("\n".join(re.findall(r".*Command \[.*", log)))
    ran = cli("replay log --iterations 1 --json")
    assert ran.status == 0, ran.err
    if words[0] == "bnorm" and "-r" in words and " -r 1" in (tmp_path / "log").read_text():
        pytest.skip("ROCm 7.2 no longer swaps -r and -s, and its lines do not show their release")
    if not {"-Y", "-z"} & set(words):  # MIOpen logs neither output padding nor a pad mode
        replayed = {each["command"] for each in ran.json["problems"]}
        assert " ".join(format_command(jobs[0]).words) in replayed


def test_replay_reads_what_miopen_logs_for_our_calls(support, cli, tmp_path):
    commands = [
        "softmax -n 2 -c 4 -H 7 -W 10 -a 2 -m 1 -F 2",
        "layernorm -N 6 -C 1 -H 1 -W 5 -o 3 -m 1 -F 1",
        "t5layernorm -X 6x1x1x5 -m 5 -F 1",
        "groupnorm -n 8 -c 8 -D 0 -H 2 -W 3 -g 4 -m 1 -F 1",
        "reduce -D 8,12 -R 1 -O 3 -F 1",
    ]
    code = (
        "from dnnbackend.cli import main\n"
        f"for each in {commands}: main([*each.split(), '--backend=rocm', '--explain', '-i=1'])"
    )
    environment = {**os.environ, "MIOPEN_ENABLE_LOGGING_CMD": "1"}
    with (tmp_path / "log").open("w") as log:
        root = Path(__file__).parents[2]
        subprocess.run([sys.executable, "-c", code], env=environment, cwd=root, stderr=log)
    ran = cli("replay log --json")
    assert ran.status == 0, ran.err
    assert {each["command"] for each in ran.json["problems"]} == set(commands)


@pytest.mark.parametrize("flags", ["-F 0 -M 0", "-F 4 -u 2 -v 2 -p 1 -q 1", "-F 2 -M 1"])
def test_miopen_logs_our_fusion_as_the_same_command(support, flags):
    if "-F 2" not in flags:
        need_opencl_convolutions(support)
    command = f"CBAInfer {IMAGE} {flags}"
    ours = [sys.executable, "-m", "dnnbackend", *command.split(), "--backend", "rocm", "--explain"]
    environment = {**os.environ, "MIOPEN_ENABLE_LOGGING_CMD": "1"}
    log = subprocess.run(
        ours, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    ).stderr
    logged = re.findall(r"LogCmdFusion\] (.*)", log)
    assert parse_command(command).jobs in {parse_command(each, logged=True).jobs for each in logged}


@pytest.mark.parametrize(
    "base",
    [
        *("conv", "CBAInfer", "CAInfer", "bnorm", "pool", "lrn", "activ", "rnn", "rnn_seq", "ctc"),
        *("softmax", "layernorm", "t5layernorm", "groupnorm", "reduce"),
    ],
)
def test_we_know_every_flag(base, tmp_path):
    if base.endswith("Infer"):
        need_fusions(tmp_path)
    pairs = re.findall(r"^\s+--(\w+)\s*-(\S) ", driver([base, "-h"], tmp_path), re.MULTILINE)
    ours = {(flag.long, short) for flag in BASES[base].flags for short in flag.shorts}
    assert set(pairs) - ours == {("help", "h")}


def test_we_know_every_operation(tmp_path):
    [listed] = re.findall(r"Supported Base Arguments: (.*)", driver(["-h"], tmp_path))
    names = [
        name + suffix
        for name, suffixes in re.findall(r"(\w+)(?:\[(.*?)\])?", listed)
        for suffix in {"", *suffixes.split("|")}
    ]
    assert len(names) > 60
    assert [name for name in names if not is_base(name)] == []


@pytest.mark.parametrize("name", ["CBAInfer", "CAInfer"])
@pytest.mark.parametrize("flags", ["-J 0", "-J 3", "-J 4 -z same -u 2 -v 2", "-J 5", "-J 6"])
def test_a_fusion_is_the_one_that_the_driver_logs(support, tmp_path, name, flags):
    need_fusions(tmp_path)
    need_opencl_convolutions(support)
    command = f"{name} -n 2 -c 4 -H 8 -W 8 -k 4 {flags}"
    log = driver(command.split(), tmp_path, MIOPEN_ENABLE_LOGGING_CMD="1")
    (workload := Workload()).read("log", io.StringIO(log))
    [entry] = workload.entries
    assert (entry.job, entry.logged, workload.bad_lines) == (*parse_command(command).jobs, 1, [])


@pytest.mark.parametrize("logs", ["0", "1"])
def test_a_terminals_record_of_one_run_is_one_problem(tmp_path, logs):
    command = f"conv {IMAGE} -k 4 -F 1 -i 1 -V 0 -& 1 -~ 1"
    output = driver(command.split(), tmp_path, MIOPEN_ENABLE_LOGGING_CMD=logs)
    assert output.startswith(f"MIOpenDriver {command}")
    text = f"$ ./bin/MIOpenDriver {command.replace('&', chr(92) + '&')}\n{output}"
    (workload := Workload()).read("log", io.StringIO(text))
    assert ([entry.calls for entry in workload.entries], workload.bad_lines) == ([1], [])
