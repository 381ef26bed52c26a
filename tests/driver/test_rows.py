"""The commands for softmax, the norms and reductions."""

import io
import re

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.driver import format_command, parse_command
from dnnbackend.driver.logs import Workload

HOST = dnn.get_backend("reference", config=dnn.Config())
LOGGED = "MIOpen(HIP): Command [LogCmd] ./bin/MIOpenDriver "


def spec(*shape, dtype="float32", layout="channels_first"):
    return dnn.TensorSpec.packed(shape, dtype, layout)


def problems_of(command, **options):
    return [job.problem for job in parse_command(command, **options).jobs]


def read(text):
    (workload := Workload()).read("log", io.StringIO(text))
    return workload


X, ROWS, TOKENS = spec(2, 6, 4, 5), spec(2, 5, dtype="float16"), spec(2, 3, 5)
ROW, PLANE, CHANNEL = spec(5), spec(4, 5), spec(6)
STATED = {
    "softmax -n 2 -c 6 -H 4 -W 5 -m 1 -F 1": HOST.problem("softmax", X, 1),
    "softmaxfp16 -n 2 -c 5 -H 1 -W 1 -a 2 -m 0 -F 2": HOST.problem(
        "softmax_backward", ROWS, ROWS, log=True
    ),
    "layernorm -N 2 -C 6 -H 4 -W 5 -o 2 -e 0.5 -m 1 -F 1": HOST.problem(
        "layer_norm", X, PLANE, PLANE, axis=2, epsilon=0.5
    ),
    "layernormfp16 -N 2 -C 0 -H 0 -W 5 -o 1 -m 0 -F 1": HOST.problem("layer_norm", ROWS),
    "layernorm -X 2x3x5 -o 2 -m 1 -F 2": HOST.problem(
        "layer_norm_backward", TOKENS, TOKENS, ROW, ROW, spec(2, 3), spec(2, 3)
    ),
    "t5layernorm -X 2x3x5 -m 5 -F 1": HOST.problem("layer_norm", TOKENS, ROW, rms=True),
    "t5layernormfp16 -X 2x5 -m 4 -F 2": HOST.problem(
        "layer_norm_backward", ROWS, ROWS, saved_inv_std=spec(2), rms=True
    ),
    "groupnorm -n 2 -c 6 -D 0 -H 4 -W 5 -g 3 -m 1 -F 1": HOST.problem(
        "group_norm", X, 3, CHANNEL, CHANNEL
    ),
    "groupnorm -n 2 -c 3 -D 0 -H 0 -W 5 -g 1 -m 0 -F 2": HOST.problem(
        "group_norm_backward", TOKENS, TOKENS, 1, None, None, spec(2, 1), spec(2, 1)
    ),
    "reduce -D 2,6,4,5 -R 2,3 -O 5 -F 1": HOST.problem("reduce", "mean", X, (2, 3)),
    "reducefp16 -D 2,5 -R 0,1 -O 2 -F 1": HOST.problem("reduce", "min", ROWS),
    "reduce -D 2,3,5 -R 0,1 -O 3 -F 2": HOST.problem(
        "reduce_backward", "max", TOKENS, ROW, ROW, (0, 1)
    ),
}


@pytest.mark.parametrize("command", STATED)
def test_a_command_is_its_problem_both_ways(command):
    assert problems_of(command) == [STATED[command]]
    assert parse_command(command).notes == ()
    assert str(format_command(STATED[command])) == f"MIOpenDriver {command}"


@pytest.mark.parametrize(
    ("command", "shape", "operations"),
    [
        ("softmax", (100, 3, 32, 32), "softmax softmax_backward"),
        ("softmax -m 0 -F 1", (100, 3072), "softmax"),
        ("layernorm", (100, 3, 32, 32), "layer_norm_training layer_norm_backward"),
        ("layernorm -X 2x3x4x5", (2, 3, 4, 5), "layer_norm"),
        ("layernorm -D 2 -L NDHWC -F 2", (100, 3, 2, 32, 32), "layer_norm_backward"),
        ("t5layernorm", (100, 3, 32, 32), "layer_norm_training layer_norm_backward"),
        ("groupnorm", (32, 32, 14, 14, 14), "group_norm"),
        ("groupnorm -H 0 -F 0", (32, 32, 14), "group_norm_training group_norm_backward"),
        ("reduce", (100, 60, 16, 240), "reduce"),
    ],
)
def test_defaults_and_passes(command, shape, operations):
    problems = problems_of(command)
    assert [each.op.name for each in problems] == operations.split()
    assert {each.inputs[0].shape for each in problems} == {shape}
    assert problems_of(str(format_command(problems[-1]))) == problems[-1:]


@pytest.mark.parametrize(
    ("problem", "nearest"),
    [
        (HOST.problem("softmax", TOKENS), "softmax -n 6 -c 5 -H 1 -W 1 -m 1"),
        (HOST.problem("softmax", TOKENS, 0), "softmax -n 1 -c 2 -H 1 -W 15 -m 1"),
        (
            HOST.problem("softmax", spec(*X.shape, layout="channels_last"), 1),
            "-n 40 -c 6 -H 1 -W 1",
        ),
        (HOST.problem("layer_norm", TOKENS, ROW), "-m 1 -F 1 # differs in offset"),
        (HOST.problem("layer_norm", X, axis=2, rms=True), "t5layernorm -X 2x6x20"),
        (HOST.problem("group_norm", X, 2, activation="silu"), "# differs in activation"),
        (HOST.problem("reduce", "sum", X, 1, keepdims=True), "# differs in keepdims, y"),
    ],
)
def test_the_nearest_command_does_the_same_work(problem, nearest):
    printed = format_command(problem)
    assert printed.differences
    assert nearest in str(printed)


def test_a_reduction_over_no_axis_has_no_command():
    with pytest.raises(dnn.UnsupportedError, match="DimsToReduce"):
        format_command(HOST.problem("reduce", "sum", X, ()))


# As MIOpen 3.4.0 and 3.5.1 wrote them.
@pytest.mark.parametrize(
    ("logged", "meant", "note"),
    [
        (
            "softmax -n 2 -c 5 -H 3 -W 4 -F 2 -a 1 -m 1 -A 1.000000 -B 0.000000",
            "softmax -n 2 -c 5 -H 3 -W 4 -F 2",
            "",
        ),
        ("layernormfp32 -n 2 -c 5 -F 1 -m 1", "layernorm -X 2x5 -o 1 -m 1", "the last axis"),
        (
            "layernormfp32 -n 2 -c 3 -D 2 -H 2 -W 5 -F 2 -m 0",
            "layernorm -N 2 -D 2 -H 2 -W 5 -o 4 -F 2",
            "the last axis",
        ),
        ("t5layernormfp32 -n 2 -c 3 -W 5 -F 1 -m 5", "t5layernorm -X 2x3x5 -F 1", "backward pass"),
        ("groupnormfp32 -n 2 -c 8 -W 3 -g 4 -m 0 -F 1", "groupnorm -n 2 -c 8 -H 0 -W 3", ""),
        (
            "reducefp -A 1 -B 0 -C 1 -D 2,3,1,4 -I 0 -N 0 -O 0 -R 1,2",
            "reduce -D 2,3,1,4 -R 1,2",
            "",
        ),
        (
            "reducefp64 -A 0 -B 0 -C 6 -D 2,3 -I 0 -N 0 -O 5 -R 0,1",
            "reducefp64 -D 2,3 -R 0,1 -O 5",
            "only half",
        ),
    ],
)
def test_the_loggers_dialect(logged, meant, note):
    workload = read(f"{LOGGED}{logged}\n" * 2)
    [entry] = workload.entries
    assert (entry.job.problem, entry.calls) == (*problems_of(meant), 2)
    assert [note in each for each in workload.notes] == [True] * bool(note)

    [bad] = read(LOGGED + logged.rsplit(" ", 2)[0]).bad_lines
    assert "cut short" in bad.reason


def test_a_logged_layer_norm_needs_no_prefix():
    assert problems_of("layernormfp16 -n 2 -c 5 -F 1 -m 0") == [HOST.problem("layer_norm", ROWS)]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("softmax -A 2", "-A/--alpha '2' cannot be honoured"),
        ("softmax -B 1", "-B/--beta '1' cannot be honoured"),
        ("softmax -a 3", "-a/--algorithm"),
        ("layernorm -o 4", "-o/--normalized_dim"),
        ("layernorm -H 0", "-H/--in_h"),
        ("layernorm -L NW", "-L/--layout"),
        ("layernorm -L NDHWC", "-L/--layout"),
        ("layernorm -X 2x0", "-X/--input"),
        ("layernorm -n 2", "--in_c: give both"),
        ("layernorm -n 2 -c 0", "--in_c"),
        ("layernorm -e -1", "-e/--eps"),
        ("layernorm -m 2", "-m/--mode"),
        ("t5layernorm -m 0", "-m/--mode"),
        ("groupnorm -g 5", "-g/--num_groups"),
        ("reduce -D 4,4", "-R/--DimsToReduce"),
        ("reduce -D 4,0,4", "-D/--DimLengths"),
        ("reduce -O 3 -I 1", "-I/--IndicesUsed: it cannot be honoured"),
        ("reducefp16 -C 0", "-C/--CompType: it cannot be honoured"),
        ("reduce -C 6", "-C/--CompType: it cannot be honoured"),
        ("reducefp64 -A 0", "-A/--alpha: it cannot be honoured"),
        ("reduce -B 1", "-B/--beta"),
        ("reduce -d x.bin", "-d/--in_data"),
    ],
)
def test_an_error_names_the_flag(command, message):
    with pytest.raises(dnn.InvalidArgumentError, match=re.escape(message)):
        parse_command(command)


@pytest.mark.parametrize(
    ("command", "same", "note"),
    [
        ("softmax -a 0", "softmax", "runs as -a 1"),
        ("layernorm -X 2x3x4x5,NHWC", "layernorm -X 2x3x4x5", "no effect"),
        ("layernorm -X 2x3x4x5 -N 7", "layernorm -X 2x3x4x5", "-N/--in_n has no effect"),
        ("groupnorm -H 14", "groupnorm", "a depth of 14"),
        ("groupnorm -H 0 -D 3", "groupnorm -H 0", "-D/--in_d has no effect"),
        ("reduce -I 1", "reduce", "-I/--IndicesUsed has no effect"),
        ("reduce -N 1", "reduce", "always propagates"),
    ],
)
def test_a_flag_that_changes_nothing_gets_a_note(command, same, note):
    assert problems_of(command) == problems_of(same)
    assert [note in each for each in parse_command(command).notes] == [True]


def test_other_reductions_are_outside_the_interface():
    workload = read("reduce -D 4,4 -R 0 -O 7\nreduceint8 -D 4,4\nreduceextremefp16 -O 1")
    assert workload.outside == {"reduce -O 7": 1, "reduceint8": 1, "reduceextremefp16": 1}


def test_only_a_command_without_its_own_sizes_is_said_to_have_the_defaults():
    assert not read("reduce -D 4,4 -R 0\nlayernorm -N 2\nt5layernorm --input=2x3").notes
    assert "default sizes" in "".join(read("reduce -N 1").notes)


@pytest.mark.parametrize("line", ["- reduce -n to 8 if memory is short", "$SRUN -N 2 -n 8 ./job"])
def test_other_uses_of_the_new_words_are_not_bad_lines(line):
    workload = read(line)
    assert (workload.entries, workload.bad_lines) == ([], [])


def test_log_commands_records_them_for_replay(cli, capsys, tmp_path):
    logging, x = HOST.with_config(log_commands=True), np.ones((2, 4, 3), "float32")
    logging.softmax(x)
    logging.layer_norm_backward(x, logging.layer_norm_training(x).y)
    logging.group_norm(x, 2)
    logging.reduce("max", x, 0)
    (tmp_path / "calls.log").write_text(capsys.readouterr().err)
    report = cli("replay calls.log --json").json
    assert report["backends"][0]["counts"] == {"verified": 5}
