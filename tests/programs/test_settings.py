"""The configuration governs a program as it does the eager calls."""

from unittest import mock

import pytest

import dnnbackend as dnn
from tests.programs.networks import CONV, SHAPE, checked, drawn, drawn_norm, operations_of
from tests.programs.test_chains_at_random import Chaining


def twice_rectified(support):
    return lambda x: support.activate(support.activate(x, "relu"), "relu")


@pytest.mark.parametrize(
    ("effect", "expected"),
    [({"algorithm": "direct"}, ["activate"] * 2), ({"scratch_limit": 0}, ["pointwise_chain"])],
)
def test_no_fusion_loses_the_algorithm_that_a_rule_asks_for(effect, expected):
    support = Chaining(dnn.Config(rules=[{"dtype": "float32", **effect}]))
    assert operations_of(checked(support, twice_rectified(support), drawn(support, 4))) == expected


def test_a_border_with_a_rule_of_its_own_is_not_folded(reference):
    support = reference.with_config(rules=[{"operation": "pad", "scratch_limit": 0}])
    w, x = drawn(support, 4, 4, 3, 3), drawn(support, *SHAPE)
    program = checked(support, lambda x: support.convolve(support.pad(x, 1), w, CONV), x)
    assert operations_of(program) == ["pad", "convolve"]


def test_every_call_logs_its_commands(support, capsys):
    support, x = support.with_config(log_commands=True), drawn(support, *SHAPE)
    program = support.compile(lambda x: support.activate(x, "relu"), x)
    for _ in range(3):
        program(x)
    assert capsys.readouterr().err.count("MIOpenDriver activ") == 3


def test_find_mode_does_not_time_the_folding_of_frozen_weights(reference, tmp_path):
    support = reference.with_config(algorithm_mode="find", tuning_dir=tmp_path)
    w, norm = drawn(support, 4, 4), drawn_norm(support, 4)
    x = drawn(support, 2, 4)
    support.compile(lambda x: support.batch_norm_inference(support.linear(x, w), norm), x)
    stored = "".join(path.read_text() for path in tmp_path.rglob("*.json"))
    assert "linear" in stored
    assert "sqrt" not in stored


@pytest.mark.parametrize("deterministic", [False, True])
def test_no_timing_decides_a_deterministic_programs_fusions(deterministic, tmp_path):
    config = dnn.Config(algorithm_mode="find", tuning_dir=tmp_path, deterministic=deterministic)
    support, slow = Chaining(config), dnn.ProfileResult("slow", 1e3, 0)
    with mock.patch.object(dnn.Plan, "profile", return_value=slow):
        program = support.compile(twice_rectified(support), drawn(support, 4))
    assert (operations_of(program) == ["pointwise_chain"]) == deterministic
