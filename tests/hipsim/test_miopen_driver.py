"""AMD's MIOpenDriver checks each family of MIOpen's kernels against its own CPU code."""

import os
import re
import subprocess

import pytest

CONVOLUTION = "-n 2 -c 4 -H 7 -W 10 -k 8 -y 3 -x 3 -p 1 -q 1"
IMAGE = "-n 3 -c 6 -H 8 -W 8"
SEQUENCES = "-n 3,3,1 -k 3 -W 8 -H 8 -l 2 -b 1"

PROBLEMS = [
    f"conv {CONVOLUTION}",
    f"conv {CONVOLUTION} --solution 0",
    f"conv {CONVOLUTION} --group_count 2 -u 2 -v 2",
    f"conv {CONVOLUTION} --in_layout NHWC --fil_layout NHWC --out_layout NHWC",
    f"conv {CONVOLUTION} --spatial_dim 3 --in_d 3 --fil_d 2",
    "conv -n 2 -c 70 -H 9 -W 9 -k 50 -y 1 -x 1 --solution 0",
    f"convfp16 {CONVOLUTION}",
    f"convbfp16 {CONVOLUTION}",
    f"bnorm {IMAGE} -m 1 -F 1 -s 1 -r 1",
    f"bnorm {IMAGE} -m 1 -F 0 -b 1 -s 1",
    f"bnorm {IMAGE} -m 0 -F 2 -r 1",
    f"bnormfp16 {IMAGE} -m 1 -F 1 -s 1 -r 1",
    "bnorm -n 16 -c 2 -H 56 -W 56 -m 1 -F 1 -s 1 -r 1",
    "pool --input 2x3x13x13 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2",
    "poolfp16 --input 2x3x8x8 -m avg",
    "pool --input 1x2x6x6x6 -m avg_in",
    f"lrn {IMAGE} -m cross",
    f"lrn {IMAGE} -m within",
    f"activ {IMAGE}",
    f"activfp16 {IMAGE} -m 2",
    f"softmax {IMAGE}",
    "tensorop",
    "reduce -D 4,6,50 -R 0,2",
    "reduce -D 8,2000 -R 1",
    f"rnn {SEQUENCES} -m lstm -r 1",
    f"rnn {SEQUENCES} -m gru",
    "rnn -n 3 -k 3 -W 8 -H 8 -l 2 -b 1 -m tanh -U 1 -P 0.5",
    "rnn_seq -n 3 -k 3 -W 8 -H 8 -l 2 -b 1 -m lstm",
    "dropout -d 4,32",
    "ctc",
]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_driver_verifies(problem, tmp_path):
    result = subprocess.run(
        ["MIOpenDriver", *problem.split(), "--iter", "1"],
        # A record of which solver won here would steer the solver choice of other tests.
        env={**os.environ, "MIOPEN_USER_DB_PATH": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    output = result.stdout + result.stderr
    if "Long Name: time Not Found" in output:
        pytest.skip("in ROCm 7.2 the driver's rnn reads a flag that it never declared")
    assert result.returncode == 0, output
    assert "verifies" in output.lower(), output
    assert not re.search(r"FAILED|Error|too large|hipsim:", output), output
