"""Shell scripts: plain variables are expanded, and any other is reported."""

import pytest

from dnnbackend.driver import parse_command
from tests.cli.test_logs import read

SIZES = "-n 2 -c 4 -H 6 -W 6"
COMMAND = f"convfp16 {SIZES} -F 2"


@pytest.mark.parametrize(
    "script",
    [
        f"op=convfp16\n./bin/MIOpenDriver $op {SIZES} -F 2",
        f'op="convfp16"  # the type\n./bin/MIOpenDriver "${{op}}" {SIZES} -F 2',
        f"export T=fp16 PASS=1\nPASS=2\n${{BIN}}MIOpenDriver conv$T {SIZES} -F $PASS > $LOG",
        "A='-n 2 -c 4'; B=\"$A -H 6 -W 6\"; MIOpenDriver convfp16 $B -F 2",
        f"EXTRA=\nMIOpenDriver {COMMAND} ${{EXTRA}}",
        f"DRIVER=$ROCM/bin/MIOpenDriver\n$DRIVER convfp16 \\\n  {SIZES} -F 2",
        f"DRIVER=$(command -v driver)\nop=convfp16\n$DRIVER $op {SIZES} -F 2",
        f'CMD="MIOpenDriver convfp16 \\\n {SIZES}"\necho "$CMD -F 2"\n$CMD -F 2',
        f'CMD="MIOpenDriver {COMMAND}"',
        f"\ufeffN=2\r\nif [ -x a ]; then\r\n  b\r\nfi\r\nF=$N\r\n{COMMAND} -F $F\r\n",
        f"for name in names:\n    pass\nif you like\nF=2\n{COMMAND} -F $F",
    ],
)
def test_plain_variables_are_expanded(script):
    workload = read(script)
    assert workload.bad_lines == []
    assert [(e.job, e.calls) for e in workload.entries] == [(*parse_command(COMMAND).jobs, 1)]


@pytest.mark.parametrize(
    "script",
    [
        f"./bin/MIOpenDriver ${{op}} {SIZES}",
        f"$DRIVER $op {SIZES}",
        f"dnnbackend $op {SIZES}",
        'run() { MIOpenDriver "$@"; }',
        "MIOpenDriver conv $ARGS",
        "MIOpenDriver.exe conv -n %N%",
        "MIOpenDriver conv -n $N\nN=2",
        "N=2\nMIOpenDriver conv -n '$N'",
        "N=2\nMIOpenDriver conv -n ${N:-4}",
        "N=2\nfor N in 4 8; do MIOpenDriver conv -n $N; done",
        "N=2\nif [ $BIG ]; then\nN=4\nfi\nMIOpenDriver conv -n $N",
        "N=2\ncase $1 in\nbig)\nN=4\n;;\nesac\nMIOpenDriver conv -n $N",
        "N=2\n[ $BIG ] && N=4\nMIOpenDriver conv -n $N",
        "N=2\nN=$((N * 2))\nMIOpenDriver conv -n $N",
        "N=2\nN+=0\nMIOpenDriver conv -n $N",
        "N=2\nread -r C N\nMIOpenDriver conv -n $N",
        "N=2 true\nMIOpenDriver conv -n $N",
        "N=$(touch made)\nMIOpenDriver conv -n $N",
        "N=11\n" + "N=$N$N\n" * 100 + "MIOpenDriver conv -n $N",
    ],
    ids=lambda script: script[:60],
)
def test_any_other_variable_is_reported(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("N", "2")
    workload = read(script)
    [bad] = workload.bad_lines
    assert "variables are not expanded" in bad.reason
    assert (workload.entries, list(tmp_path.iterdir())) == ([], [])


def test_each_command_has_the_value_of_its_time():
    workload = read("N=1\nconv -n $N -F 1\nN=2\nconv -n $N -F 1")
    assert [entry.job.problem.x.shape[0] for entry in workload.entries] == [1, 2]


def test_a_command_in_a_loop_counts_once_and_says_so():
    workload = read(f"for i in 1 2 3\ndo\n  MIOpenDriver {COMMAND}\ndone")
    assert [entry.calls for entry in workload.entries] == [1]
    assert [place for note, place in workload.notes.items() if "counts once" in note] == ["log:3"]
