"""Shell scripts: plain variables are expanded, and any other is reported."""

import pytest

from dnnbackend.driver import parse_command
from tests.driver.test_logs import read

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
        f'CMD="MIOpenDriver convfp16 {SIZES}"\nCMD+=" -F 2"\n$CMD',
        *(
            f'CMD="MIOpenDriver {COMMAND}"\n{use}'
            for use in ('log "$CMD"; $CMD', "echo $CMD && $CMD", 'say "run $CMD"\neval "$CMD"')
        ),
        f'out="$(MIOpenDriver {COMMAND})"\necho "$out,$out"\ngrep x <<< "$out"',
        f'A="MIOpenDriver convfp16 {SIZES}"\nB="-F 2"\neval "$A" "$B"',
        f'T=fp\nMIOpenDriver conv"$T"16 {SIZES} -F 2',
        f'F=2\necho "results for F below, F=$F"\necho F=$F\n{COMMAND} -F $F; F=$(next)',
        f"F=2 && {COMMAND} -F $F && F=4",
        f"f() {{\n  local F=1\n}}\n(cd a; b)\nF=2\nf\n{COMMAND} -F $F",
        f"if a\nthen b\nelif c\nthen\nd\nelse e; fi\nF=2\n{COMMAND} -F $F",
        f"for ((i=0; i<2; i++)); do a; done\ncat <<EOF\nif a; then\nEOF\nF=2\n{COMMAND} -F $F",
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
        "N+=0\nMIOpenDriver conv -n $N",
        *(
            f"N=2\n{setting}\nMIOpenDriver conv -n $N"
            for setting in (
                "if grep -q a b\nthen\nN=4\nfi",
                "[ $BIG ] && {\nN=4\n}",
                "[ $BIG ] &&\nN=4",
                "if a; then\nb || { c; exit; }\nN=4\nfi",
                "cat a | while read b; do\nN=4\ndone",
                "(\nN=4\n)",
                "cat > a <<'EOF'\nN=4\nEOF",
                "cat > a <<end\nN=4\nend",
                "grow()\n{\nN=4\n}\nN=2\ngrow",
                'let "N = 4"',
            )
        ),
        *(
            f"{start} {sizes}"
            for start in ("$DRV conv$t", "$DRV conv${t}", "time $DRV $op", "A=1 $DRV $op")
            for sizes in (SIZES, "--batchsize 2 --in_channels 4")
        ),
        f"srun -N 1 $DRV $op {SIZES}",
        f"conv$t {SIZES}",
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


@pytest.mark.parametrize(
    "head", ["for i in 1 2 3\ndo", "cat a |\n  while read b; do", "while IFS= read -r b\ndo"]
)
def test_a_command_in_a_loop_counts_once_and_says_so(head):
    workload = read(f"{head}\n  MIOpenDriver {COMMAND}\ndone")
    assert [entry.calls for entry in workload.entries] == [1]
    assert [place for note, place in workload.notes.items() if "counts once" in note] == ["log:3"]


@pytest.mark.parametrize("operator", [";", " &&", " ||", " &"])
def test_each_statement_of_a_line_is_read(operator):
    line = f'echo "a; b"{operator} $DRV {COMMAND}{operator} MIOpenDriver {COMMAND} -n 3'
    workload = read(f"{line}\n{COMMAND}")
    assert [(e.job.problem.x.shape[0], e.calls) for e in workload.entries] == [(2, 2), (3, 1)]


@pytest.mark.parametrize(
    "line",
    [
        "$DRV $op $ARGS",
        "timeout 60 $CMD",
        "srun bin/MIOpenDriver $ARGS",
        "cp bin/MIOpenDriver $OUT/",
        'ln -s /opt/bin/MIOpenDriver "$HOME/bin"',
        "Path to MIOpenDriver: $HOME/bin",
    ],
)
def test_a_variable_that_may_hold_a_command_gets_a_note(line):
    workload = read(line)
    assert (workload.entries, workload.bad_lines) == ([], [])
    assert "variables are not expanded" in "".join(workload.notes)


@pytest.mark.parametrize(
    ("script", "note"),
    [
        (f"test -f done || {COMMAND}", "conditions and functions are not followed"),
        (f'CMD="MIOpenDriver {COMMAND}"\necho "Base: $CMD"', "as it stands"),
        (f'ARGS="{COMMAND}"', "as it stands"),
        (f"F=2\nsource env.sh\n{COMMAND} -F $F", "sources are not read"),
        (f'CMD="MIOpenDriver {COMMAND}"\n[ $A ] && CMD+=" -g 2"\n$CMD', "as it stands"),
        (f'echo "MIOpenDriver {COMMAND}"\n{COMMAND}', "print or quote"),
    ],
)
def test_what_is_assumed_is_said(script, note):
    workload = read(script)
    assert [entry.calls for entry in workload.entries] == [1]
    assert note in "".join(workload.notes)
