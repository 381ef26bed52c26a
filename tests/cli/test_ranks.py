"""`dnnbackend tune` under a launcher, and what `info` and `replay` say of rules."""

import collections
import errno
import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dnnbackend.cli import ranks
from dnnbackend.reference import ReferenceSupport
from tests.frameworks import NO_TORCH, ROOT, TORCHRUN

# The fusions all have the same convolution as a step, and so has the first command.
CONV = "-n 1 -c 2 -H 5 -W 5 -k 2 -y 3 -x 3"
COMMANDS = [
    f"conv {CONV} -F 1",
    *(f"CBAInfer {CONV} -F 4 -m {mode}" for mode in range(1, 8)),
    *(f"lrn -n {n} -c 3 -H 4 -W 4 -F 1" for n in range(1, 5)),
]
NOTING = f"{__name__}:Noting"


class Noting(ReferenceSupport):
    """Notes each problem that it times. The rank `DYING_RANK` is killed in its second."""

    searches = 0

    def search(self, problem, call, exhaustive):
        Noting.searches += 1
        if Noting.searches == 2 and os.environ.get("DYING_RANK", "none") == os.environ.get("RANK"):
            os.kill(os.getpid(), 9)
        with open("timed", "a") as notes:
            notes.write(f"{os.environ.get('RANK')} {problem}\n")
        if problem.op.name == "convolve" and "RANK" in os.environ:
            time.sleep(0.5)  # so that the other ranks come to this step meanwhile


@pytest.fixture(autouse=True)
def log(cli, launcher, tmp_path):
    (path := tmp_path / "model.log").write_text("\n".join(COMMANDS))
    return path


def torchrun(count, **variables):
    pytest.importorskip("torch", reason=NO_TORCH)
    command = [sys.executable, *TORCHRUN.split(), "--nproc-per-node", str(count)]
    command += ["-m", "dnnbackend", "tune", "model.log"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "DNNBACKEND_BACKEND": NOTING} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def timed():
    """The ranks that timed each problem."""
    found = collections.defaultdict(list)
    for line in Path("timed").read_text().splitlines():
        rank, _, problem = line.partition(" ")
        found[problem].append(rank)
    return found


def assert_complete(cli):
    ran = cli(f"tune model.log --backend {NOTING}")
    assert f"{len(COMMANDS)} problems, {len(COMMANDS)} already tuned;" in ran.out


def test_four_ranks_under_torchrun_time_no_problem_twice(cli):
    done = torchrun(4)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("takes 3 of 12 problems, as one of 4 ranks") == 4
    assert_complete(cli)
    assert {len(each) for each in timed().values()} == {1}
    assert {rank for [rank] in timed().values()} == set("0123")
    assert len(timed()) == len(cli("tuning list --json").json)


@pytest.mark.slow
def test_a_second_run_finishes_what_a_killed_rank_left(cli):
    assert torchrun(4, DYING_RANK="2").returncode != 0
    stored = {str(record) for record in cli("tuning list --json").json}
    assert torchrun(4).returncode == 0
    assert_complete(cli)
    assert stored < {str(record) for record in cli("tuning list --json").json}


@pytest.mark.parametrize(
    ("rank", "size"),
    [("SLURM_PROCID", "SLURM_NTASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")],
)
def test_the_shares_make_up_the_log(cli, launcher, rank, size):
    lines = []
    for each in range(5):
        launcher(**{rank: each, size: 5})
        ran = cli("tune model.log")
        assert ran.status == 0
        assert all(line.startswith(f"[rank {each}] ") for line in ran.out.splitlines())
        lines += [line.partition(": ")[2] for line in ran.out.splitlines() if "tuned, " in line]
    assert len([line for line in lines if line]) == len(set(lines) - {""}) == len(COMMANDS)


@pytest.mark.backend("rocm")
def test_each_rank_takes_its_own_gpu_unless_one_is_configured(support, cli, launcher, monkeypatch):
    if support.device_count() < 2:
        pytest.skip("it needs two GPUs")
    Path("model.log").write_text("activ -n 1 -c 2 -H 3 -W 3 -F 1\nactiv -n 2 -c 2 -H 3 -W 3 -F 1")
    for rank in range(2):
        launcher(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=2)
        ran = cli("tune model.log --backend rocm")
        assert f"rocm:{rank} takes 1 of 2 problems" in ran.out
        assert "1 problem, 1 tuned" in ran.out
    monkeypatch.setenv("DNNBACKEND_DEVICE", "0")
    assert "rocm:0 takes" in cli("tune model.log --backend rocm").out


@pytest.mark.backend("rocm", "cuda")
@pytest.mark.filterwarnings("ignore:using the reference backend")
def test_a_rank_without_a_gpu_does_not_tune_its_share_on_the_host(support, cli, launcher):
    count = support.device_count() + 1
    launcher(RANK=count, LOCAL_RANK=count, WORLD_SIZE=count + 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dnnbackend.config.launchers.hides_devices", lambda: False)
        ran = cli(f"tune model.log --backend {support.name},reference")
    assert (ran.status, "one rank for each device" in ran.err) == (2, True)
    assert cli("tuning list --json").json == []


def test_ranks_whose_problems_are_each_others_steps_do_not_wait_for_each_other(cli, log):
    layer = "conv -n 1 -c 4 -H 9 -W 9 -k 4 -y 5 -x 5 -u 2 -v 2 -F 1"
    log.write_text(f"{layer}\n{layer} -I NHWC -f NHWC -O NHWC")
    done = torchrun(2, DNNBACKEND_DENIED_ALGORITHMS="gemm*")
    assert (done.returncode, done.stdout.count("1 problem, 1 tuned")) == (0, 2)


def test_conform_tests_the_backend_whatever_the_rules_say(cli, monkeypatch):
    monkeypatch.setenv("DNNBACKEND_RULES", '[{run_on = "reference"}]')
    words = "conform --backend tests.backends:Narrow -k lrn-float32 --require lrn-float32 --cases 1"
    assert cli(words).status == 1


def test_ranks_refuse_standard_input(cli, launcher):
    launcher(RANK=0, WORLD_SIZE=2)
    ran = cli("tune -")
    assert (ran.status, "give a file" in ran.err) == (2, True)


@pytest.mark.parametrize(("cause", "warnings"), [(errno.ENOLCK, 1), (errno.EAGAIN, 0)])
def test_neither_a_disk_without_locks_nor_a_hung_rank_stops_tuning(
    cli, launcher, monkeypatch, cause, warnings
):
    def refuse(*arguments):
        raise OSError(cause, os.strerror(cause))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(ranks, "_LONGEST_WAIT", 0.001)
    launcher(RANK=0, WORLD_SIZE=4)
    ran = cli("tune model.log")
    assert (ran.status, ran.err.count("cannot lock")) == (0, warnings)
    assert "3 problems, 3 tuned" in ran.out


def test_tune_skips_what_is_shipped_or_decided_by_a_rule(cli, log, monkeypatch):
    log.write_text("\n".join(COMMANDS[-3:]))
    Path("dnnbackend.toml").write_text(
        '[[rules]]\nshape = "2x*"\nalgorithm = "direct"\n'
        '[[rules]]\nshape = "3x*"\nalgorithm_mode = "immediate"'
    )
    assert "3 problems, 2 decided by a rule, 1 tuned" in cli("tune model.log").out
    cli("tuning export all.json")
    cli("tuning clear")
    monkeypatch.setenv("DNNBACKEND_SHIPPED_TUNING", "all.json")
    assert "2 decided by a rule, 1 already tuned" in cli("tune model.log").out
    assert f"shipped tuning: {log.parent / 'all.json'}, 1 record" in cli("info").out


@pytest.fixture
def rules():
    Path("dnnbackend.toml").write_text(
        '[[rules]]\noperation = "convolve"\nalgorithm = "direct"\n'
        '[[rules]]\nshape = "[12]x3x*"\nscratch_limit = "1MiB"\n'
        '[[rules]]\noperation = "ctc_loss"\nrun_on = "reference"'
    )


def test_info_lists_the_rules(cli, rules):
    assert cli("info").out.splitlines()[-3:] == [
        "rule 1: operation=convolve -> algorithm=direct",
        "rule 2: shape=[12]x3x* -> scratch_limit=1048576",
        "rule 3: operation=ctc_loss -> run_on=reference",
    ]
    listed = cli("info --json").json["configuration"]["rules"]["value"]
    assert listed[2] == {"operation": ["ctc_loss"], "run_on": "reference"}


@pytest.mark.parametrize(
    ("option", "counts"), [("--no-verify", [8, 2, 0]), ("--dry-run", [1, 2, 0])]
)
def test_replay_counts_each_rules_problems(cli, rules, option, counts):
    assert "rule 2 matched 2 problems: shape=" in cli("replay model.log", option).out
    report = cli("replay model.log --json -", option).json
    assert [each["problems"] for each in report["rules"]] == counts
