"""`dnnbackend conv` and the other operations."""

import pytest

from dnnbackend.cli.measure import folding
from dnnbackend.driver import parse_command

IMAGE = "-n 2 -c 4 -H 7 -W 6"
FAULTY = "--backend tests.cli.faulty:"

COMMANDS = [
    f"conv {IMAGE} -k 4 -p 1 -b 1",
    f"convfp16 {IMAGE} -k 4 -g 2 -u 2 -m trans -Y 1 -I NHWC -f NHWC -O NHWC",
    f"convint8 {IMAGE} -k 4",
    f"CBAInfer {IMAGE} -k 4 -F 0 -M 1 -z same -u 2",
    f"bnorm {IMAGE} -m 1 -F 1 -r 1",
    f"bnormfp16 {IMAGE} -m 0 -b 1 -s 1",
    "pool -W 2x3x8x8,300x90x10x1 -u 2",
    f"lrn {IMAGE} -m cross",
    f"activ {IMAGE} -m 8 -A 0.1",
    f"activfp16 {IMAGE} -m gelu",
    f"CBAInfer {IMAGE} -k 4 -F 0 -m silu",
    f"bnorm {IMAGE} -m 1 -b 1 -f hard_swish",
    "rnn -n 3,2 -k 3 -W 4 -H 4 -m lstm -b 1",
    "rnn_seq -n 3 -k 3 -K 1,3,0 -I 3 -W 4 -H 4 -l 2 -U 1 -P 0.5 -L 5",
    "ctc -n 3 -k 9,7 -l 3,0,2",
    f"softmax {IMAGE} -a 2",
    f"softmaxfp16 {IMAGE} -m 0",
    "layernorm -N 2 -C 4 -H 7 -W 6 -L NHWC -o 2 -m 1",
    "layernormbfp16 -X 2x3x40 -o 2",
    "t5layernormfp16 -X 2x3x40",
    f"groupnorm {IMAGE} -D 0 -g 2 -m 1 -F 0",
    "reduce -D 2,3,4 -R 0,2 -O 3 -F 0",
    "reducefp64 -D 2,3,4 -R 0,1,2 -O 5",
]

FOLDED = [
    "conv -n 9 -c 7 -k 8 -H 5 -W 5 -b 1 -I NHWC",
    "convfp16 -n 9 -c 14 -k 21 -g 7 -H 5 -W 5",
    "CBAInfer -n 9 -c 4 -k 8 -H 5 -W 5 -F 0",
    "CBAInfer -n 9 -c 8 -k 8 -g 8 -H 5 -W 5 -F 0 -M 1",
    "bnorm -n 9 -c 8 -H 3 -W 3 -F 1 -r 1",
    "bnorm -n 9 -c 8 -H 3 -W 3 -m 1 -b 1",
    "bnorm -n 9 -c 8 -H 3 -W 3 -m 1 -F 2",
    "pool -W 9x8x5x5,NHWC",
    "lrn -n 9 -c 8 -H 5 -W 5 -m cross",
    "lrn -n 9 -c 8 -H 5 -W 5 -m within",
    "activ -n 9 -c 8 -H 2 -W 2",
    "rnn -n 12 -k 3 -W 4 -H 4 -m lstm",
    "softmax -n 9 -c 8 -H 5 -W 7",
    "layernorm -N 12 -C 8 -H 2 -W 5 -o 2 -m 1",
    "t5layernorm -X 12x7x5",
    "groupnorm -n 12 -c 8 -D 0 -H 2 -W 2 -m 1 -F 0",
    "reduce -D 9,2,8,3 -R 1,3 -O 2 -F 0",
    "reducefp16 -D 9,2,8,3 -R 0,1 -O 5 -F 0",
]


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(folding, "ELEMENT_BUDGET", 0)


def statuses(ran):
    return {result["status"] for result in ran.json["results"]}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_operation_is_verified_and_timed(support, cli, command):
    ran = cli(f"{command} -i 2 --json --backend {support.name}")
    assert (ran.status, statuses(ran)) == (0, {"verified"}), ran.out
    for result in ran.json["results"]:
        figures = "kernel_seconds", "wall_seconds", "gflop_per_second", "gb_per_second"
        assert all(result[name] > 0 for name in figures)


@pytest.mark.usefixtures("everything_is_large")
@pytest.mark.parametrize("command", FOLDED)
def test_large_problems_are_checked_through_small_ones(cli, command):
    for job in parse_command(command).jobs:
        assert folding.elements(folding.Folding(job).small) < folding.elements(job.problem)
    assert statuses(cli(f"{command} -i 1 --json")) == {"verified"}
    assert statuses(cli(f"{command} -i 1 --json {FAULTY}LastElementWrong")) == {"wrong"}


@pytest.mark.usefixtures("everything_is_large")
@pytest.mark.parametrize("fault", ["WritesNothing", "SamplesShifted"])
def test_a_wrong_result_fails_and_has_no_time(cli, fault):
    ran = cli(f"conv -n 9 -k 8 -H 5 -W 5 --json {FAULTY}{fault}")
    assert (ran.status, statuses(ran)) == (1, {"wrong"})
    assert {result["kernel_seconds"] for result in ran.json["results"]} == {None}


@pytest.mark.parametrize(
    "problem", ["conv -n 64 -c 1 -k 1 -H 32 -W 32 -F 4", "reduce -D 2,65536 -R 1"]
)
def test_a_small_error_in_a_long_sum_is_found(cli, problem):
    command = f"{problem} -i 1 --json"
    assert statuses(cli(command)) == {"verified"}
    assert statuses(cli(f"{command} {FAULTY}LastElementWrong")) == {"wrong"}


def test_ctc_is_never_verified_on_labels_that_cannot_fit(cli):
    assert "--label_len" in cli("ctc -c 1 -k 4 -l 3").err
    assert statuses(cli(f"ctc -c 1 -k 5 -l 3 --json {FAULTY}LastElementWrong")) == {"wrong"}


def test_unchecked_and_unsupported_are_not_called_verified(cli):
    assert statuses(cli(f"lrn {IMAGE} -V 0 --json {FAULTY}WritesNothing")) == {"unverified"}
    ran = cli(f"lrn {IMAGE} --json --backend tests.backends:Narrow")
    assert (ran.status, statuses(ran)) == (1, {"unsupported"})


def test_the_text_has_shapes_figures_and_the_device(support, cli):
    ran = cli(f"./bin/MIOpenDriver conv {IMAGE} -k 4 -p 1 -F 1 --backend={support.name}")
    assert "x 2x4x7x6, w 4x4x3x3 -> y 2x4x7x4" in ran.out
    assert all(word in ran.out for word in ("scratch", "GFLOP/s", "GB/s", "verified"))
    assert ("timings are meaningless" in ran.out) == ("simulated" in support.device.name)


def test_explain_times_every_algorithm(cli):
    [result] = cli(f"conv {IMAGE} -F 1 --explain --json").json["results"]
    others = {each["algorithm"]: each for each in result["other_algorithms"]}
    assert result["algorithm"] == "gemm"
    assert others["direct"]["kernel_seconds"] > 0
    assert "gemm (chosen)" in cli(f"conv {IMAGE} -F 1 --explain").out


def test_solution_pins_or_finds(cli):
    command = f"conv {IMAGE} -F 1 --json -S"
    assert cli(command, "direct").json["results"][0]["algorithm"] == "direct"
    assert "not offered" in cli(command, "85").json["results"][0]["detail"]
    assert cli("tuning list --json").json == []
    assert cli(command, "-1").status == 0
    assert cli("tuning list --json").json != []


@pytest.mark.backend("rocm")
def test_solution_takes_miopens_id(support, cli):
    ran = cli(f"conv {IMAGE} -k 4 -p 1 -F 1 -S 85 --json --backend rocm")
    assert ran.json["results"][0]["algorithm"] == "direct_85"


def test_time_and_wall_can_be_turned_off(cli):
    [result] = cli(f"activ {IMAGE} -F 1 -t 0 -w 0 --json").json["results"]
    assert (result["kernel_seconds"], result["wall_seconds"]) == (None, None)


@pytest.mark.parametrize(
    "command",
    [
        *(f"{base} -n 2000000000 -c 2000000000" for base in ("conv", "bnorm", "CBAInfer")),
        *(f"{base} -n 2000000000 -c 2000" for base in ("softmax", "layernorm", "groupnorm")),
        "reduce -D 2000000000,2000000 -R 0,1",
        "rnn -H 2000000000",
        "ctc -n 64 -k 1000000 -l 500000",
        "pool -W 9x9x4x900 -y 2000000000 -p 1999999999 -v 2000000000",
    ],
)
def test_a_problem_beyond_memory_is_refused(cli, command):
    ran = cli(f"{command} --json")
    assert (ran.status, statuses(ran)) == (1, {"too large"})
