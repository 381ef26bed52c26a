"""How rules are written, and which problems they match."""

import copy
import pickle

import attrs
import numpy as np
import pytest

import dnnbackend as dnn
from tests.helpers import spec

RULES = [
    {"operation": "*convolve*", "shape": "*x96x56x56", "algorithm": "depthwise*"},
    {"operation": "ctc_loss", "scratch_limit": None, "run_on": "reference"},
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_same_rules_as_python(file, encoding):
    text = """
        [[rules]]
        Operation = *convolve*   # no quotes
        shape = "* x 96 x 56 x 56"
        algorithm = ["depthwise*"]
        [[rules]]
        run-on = Reference
        scratch_limit = none
        operation = "ctc_loss"
    """
    file.write_text(text, encoding, newline="\r\n")
    assert dnn.Config.load() == dnn.Config(rules=RULES)


def test_a_variable_replaces_the_files_rules(file, monkeypatch):
    file.write_text('[[rules]]\noperation = "lrn"')
    monkeypatch.setenv("DNNBACKEND_RULES", '[{operation = "pool", allow_tf32 = true}]')
    assert dnn.Config.load() == dnn.Config(rules=[{"operation": "pool", "allow_tf32": True}])
    monkeypatch.setenv("DNNBACKEND_RULES", "none")
    assert dnn.Config.load() == dnn.Config()


def test_rules_survive_copying_and_printing():
    config = dnn.Config(rules=RULES)
    copies = [
        pickle.loads(pickle.dumps(config)),
        copy.deepcopy(config),
        dnn.Config(**attrs.asdict(config)),
        dnn.Config(rules=eval(repr(config.rules))),
    ]
    assert {config, *copies} == {config}


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ({"operaton": "lrn"}, "unknown key 'operaton'; did you mean 'operation'"),
        ({"operation": "convolv"}, "no operation matches 'convolv'; did you mean 'convolve'"),
        ({"operation": ["lrn", "*convolution*"]}, r"no operation matches '\*convolution\*'"),
        ({"operation": ""}, "give a name, or leave the key out"),
        ({"dtype": "flaot16"}, "did you mean 'float16'"),
        ({"features": ["stride", "dilated"]}, "did you mean 'dilation'"),
        ({"shape": "Nx96x56x56"}, "shape cannot be 'Nx96x56x56': give sizes"),
        ({"filter_shape": [3, None]}, "filter_shape cannot be"),
        ({"algorithm_mode": "fnd"}, "did you mean 'find'"),
        ({"scratch_limit": "lots"}, "a size such as"),
        ({"run_on": ["a", "b"]}, "name one backend"),
        ({"backend": "auto"}, "name the backends themselves"),
        ({"tuning_dir": "x"}, r"it goes above the first \[\[rules\]\]"),
        ({"run_on": "reference", "Run-On": "fft"}, "run_on is given twice"),
        ("ctc_loss", "it must be a table"),
    ],
)
def test_a_bad_rule_is_named_with_the_nearest_choice(rule, advice):
    with pytest.raises(dnn.ConfigError, match=f"rule 2: .*{advice}"):
        dnn.Config(rules=[{}, rule])


@pytest.mark.parametrize("rules", ["ctc_loss", '[{"operation": "lrn"}]', 3, "[" * 5000])
def test_rules_that_are_not_a_list_get_an_example(rules):
    with pytest.raises(dnn.ConfigError, match="give a list such as"):
        dnn.Config(rules=rules)


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ({"run_on": "refrence"}, "did you mean 'reference'"),
        ({"run_on": "cuda"}, "must be a usable backend on the host"),
        ({"run_on": "absent:Backend"}, "cannot import absent:Backend"),
        ({"backend": "rocn"}, "did you mean 'rocm'"),
        ({"backend": "rocm", "run_on": "refrence"}, "did you mean 'reference'"),
        ({"backend": "dnnbackend.reference.support:ReferenceSupport"}, "own name, 'reference'"),
    ],
)
def test_a_rules_backends_are_checked_on_opening(rule, advice):
    with pytest.raises(dnn.ConfigError, match=f"rule 1: .*{advice}"):
        dnn.get_backend("reference", config=dnn.Config(rules=[rule]))


def test_a_rule_for_a_plug_in_that_this_node_lacks_is_idle(reference):
    support = reference.with_config(rules=[{"backend": "npu", "run_on": "npu_host"}])
    assert "rule" not in support.plan(support.problem("activate", spec(2), "relu")).explain()


def test_a_rule_may_name_an_installed_operation(own_registries, tmp_path, monkeypatch):
    with pytest.raises(dnn.ConfigError, match="no operation matches 'cumsum'"):
        dnn.Config(rules=[{"operation": "cumsum"}])
    (metadata := tmp_path / "cumsum-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: cumsum\nVersion: 1.0")
    (metadata / "entry_points.txt").write_text("[dnnbackend.operations]\nc = dnnbackend_cumsum")
    monkeypatch.syspath_prepend(tmp_path)
    assert dnn.Config(rules=[{"operation": "cumsum"}]).rules[0]["operation"] == ("cumsum",)


@pytest.mark.parametrize(
    ("conditions", "matched"),
    [
        ({}, "forward data filter pool"),
        ({"operation": "convolve"}, "forward"),
        ({"operation": "CONVOLVE*"}, "forward data filter"),
        ({"operation": ["pool", "*_data"]}, "data pool"),
        ({"backend": ["rocm", "reference"]}, "forward data filter pool"),
        ({"backend": "cuda"}, ""),
        ({"dtype": np.float16}, "pool"),
        ({"dtype": ["float32", "bfloat16"]}, "forward data filter"),
        ({"features": "padding"}, "forward data filter"),
        ({"features": ["padding", "groups"]}, ""),
        ({"shape": "*x4x8x8"}, "forward filter pool"),
        ({"shape": "*x8"}, "forward data filter pool"),
        ({"shape": "2x4x8"}, ""),
        ({"shape": (2, 6, "*", "*")}, "data"),
        ({"shape": "(2, 6, 8, 8)"}, "data"),
        ({"shape": "2\N{MULTIPLICATION SIGN}[5-7]X?x8"}, "data"),
        ({"shape": "2 6 8 8"}, "data"),
        ({"shape": ["9x9", "*x6x8x8"]}, "data"),
        ({"shape": "9x9, *x6x8x8"}, "data"),
        ({"filter_shape": "6x4x3x3"}, "forward data filter"),
        ({"filter_shape": "*"}, "forward data filter"),
        ({"filter_shape": "*x3x3", "shape": "*x4x8x8", "operation": "*filter"}, "filter"),
    ],
)
def test_a_rule_matches_where_all_its_conditions_hold(reference, conditions, matched):
    support = reference.with_config(rules=[conditions | {"algorithm": "direct"}])
    x, w, y = spec(2, 4, 8, 8), spec(6, 4, 3, 3), spec(2, 6, 8, 8)
    conv, pooling = dnn.ConvolutionDescriptor(padding=1), dnn.PoolingDescriptor("max", 2)
    problems = {
        "forward": support.problem("convolve", x, w, conv),
        "data": support.problem("convolve_backward_data", y, w, conv, x.shape),
        "filter": support.problem("convolve_backward_filter", x, y, conv, w.shape),
        "pool": support.problem("pool", spec(2, 4, 8, 8, dtype="float16"), pooling),
    }
    direct = [name for name, each in problems.items() if support.plan(each).algorithm == "direct"]
    assert direct == matched.split()
