"""Reading and printing MIOpenDriver's commands."""

import re
import shlex

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend.driver import format_command, parse_command
from dnnbackend.driver.parsing import BASES, FAMILIES
from dnnbackend.ops.activation import MODE_FEATURES

SMALL = st.integers(1, 4)
LAYOUT = st.sampled_from(["channels_first", "channels_last"])
HOST = dnn.get_backend("reference", config=dnn.Config())


def problems_of(command, **options):
    return [job.problem for job in parse_command(command, **options).jobs]


@st.composite
def activations(draw):
    mode = draw(
        st.sampled_from(sorted(set(dnn.ActivationMode) - {"relu6", "band_pass"} - MODE_FEATURES))
    )
    count = {"tanh": 2, "power": 3, "clipped_relu": 1, "leaky_relu": 1, "elu": 1}.get(mode, 0)
    return dnn.Activation(mode, *(draw(st.floats(0, 1e9)) for _ in range(count)))


@st.composite
def problems(draw, method):
    """What a command can say, stated through the library's own methods."""
    dtype = draw(st.sampled_from(["float32", "float16"]))
    is_plain = method.startswith(("lrn", "activate"))
    axes = 2 if is_plain else draw(st.integers(2, 3))
    layout = "channels_first" if is_plain else draw(LAYOUT)

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(axes))

    def norm_for(data):
        shape = data.shape[1:] if draw(st.booleans()) else data.shape[1:2]
        return dnn.BatchNorm(*[dnn.TensorSpec(shape, "float32")] * 4)

    groups = draw(SMALL)
    x = dnn.TensorSpec.packed((draw(SMALL), groups * draw(SMALL), *each(5, 9)), dtype, layout)
    w_shape = (groups * draw(SMALL), x.shape[1] // groups, *each(1, 3))
    w = dnn.TensorSpec.packed(w_shape, dtype, draw(LAYOUT))
    conv = dnn.ConvolutionDescriptor(each(0, 2), each(1, 3), each(1, 2), groups)
    y = HOST.problem("convolve", x, w, conv).y
    padding = "same" if draw(st.booleans()) else each(0, 1)
    pooling = dnn.PoolingDescriptor(
        draw(st.sampled_from(dnn.PoolingMode)), each(2, 4), each(1, 3), padding
    )
    trained = HOST.problem("pool_training", x, pooling)
    numbers = (draw(st.floats(0, 9)) for _ in range(3))
    lrn = dnn.LrnDescriptor(draw(SMALL), *numbers, draw(st.sampled_from(dnn.LrnMode)))
    norm, activation = norm_for(x), draw(activations())
    saved = [norm.scale] * 2 * draw(st.booleans())
    fused = {
        "bias": draw(st.sampled_from([None, dnn.TensorSpec(y.shape[1:2], dtype)])),
        "batch_norm": draw(st.sampled_from([None, norm_for(y)])),
        "activation": activation,
    }
    arguments, keywords = {
        "convolve": ((x, w, conv), {}),
        "convolve_backward_data": ((y, w, conv, x.shape), {}),
        "convolve_backward_filter": ((x, y, conv, w.shape), {}),
        "fused_convolve": ((x, w, conv), fused),
        "batch_norm_inference": ((x, norm), {"activation": activation}),
        "batch_norm_training": ((x, norm), {"activation": activation}),
        "batch_norm_backward": ((x, x, norm, *saved), {"activation": activation}),
        "pool": ((x, pooling), {}),
        "pool_backward": ((x, trained.y, trained.y, pooling), {"reserve": trained.indices}),
        "lrn": ((x, lrn), {}),
        "lrn_backward": ((x, x, x, lrn), {}),
        "activate": ((x, activation), {}),
        "activate_backward": ((x, x, x, activation), {}),
    }[method]
    return HOST.problem(method, *arguments, **keywords)


METHODS = (
    "convolve convolve_backward_data convolve_backward_filter fused_convolve batch_norm_inference "
    "batch_norm_training batch_norm_backward pool pool_backward lrn lrn_backward activate "
    "activate_backward"
)


@given(st.tuples(*map(problems, METHODS.split())))
def test_problem_to_command_to_problem_is_the_identity(drawn):
    for problem in drawn:
        printed = format_command(problem)
        assert printed.differences == ()
        assert problems_of(str(printed)) == [problem]
        assert shlex.join(printed.words) == " ".join(printed.words)  # it needs no quoting


@given(st.data())
def test_sequence_jobs_survive_printing(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    def listed(low, high):
        return ",".join(map(str, data.draw(st.lists(st.integers(low, high), max_size=4))))

    network = (
        f"-k 4 -W 3 -H 3 -l {pick(1, 2)} -m {pick(*dnn.RnnCell)} -r {pick(0, 1)} -b {pick(0, 1)} "
        f"-p {pick(0, 1)} -U {pick(0, 1)} -P 0.25 -L 7 -M {pick(0, 9)} -c {pick(0, 1)}"
    )
    inputs, labels = listed(3, 9), listed(0, 3)
    assume(inputs and labels)
    for command in (
        f"rnn -n {pick('4', '4,4,1', '3,2,1,1')} {network}",
        f"rnn_seqfp16 -n 4 --seq_len_array={listed(0, 4)} -I {pick(1, 2, 3)} {network}",
        f"ctc -n 4 -c 5 -b {pick(0, 5)} -k {inputs} -l {labels}",
    ):
        for job in parse_command(command).jobs:
            assert parse_command(str(format_command(job))).jobs == (job,)


@pytest.mark.parametrize("base", BASES)
def test_every_default_command_is_valid(base):
    assert {problem.dtype for problem in problems_of(base)} == {BASES[base].bases[base]}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: next(iter(family.bases)))
def test_no_two_flags_share_a_spelling(family):
    assert len(family.by_spelling) == sum(len(flag.shorts) + 1 for flag in family.flags)


@pytest.mark.parametrize(
    ("mode", "parts"), list(enumerate(["CBNA", "CNA", "NA", "CN", "CBA", "CA", "CB"]))
)
def test_fusion_modes(mode, parts):
    [problem] = problems_of(f"CBAInfer -F {mode}")
    present = {"C": "w", "B": "bias", "N": "scale"}
    found = [part for part, name in present.items() if name in problem.operands]
    assert "".join(found) + "A" * bool(problem.activation) == parts
    assert problems_of(f"CBAInfer -J {mode}") == [problem]


@pytest.mark.parametrize(("mode", "size"), [("conv", 5), ("same", 4), ("valid", 3)])
def test_fusion_pad_modes(mode, size):
    [problem] = problems_of(f"CBAInfer -H 8 -u 2 -p 2 -M 0 -z {mode}")
    assert problem.scale.shape == problem.y.shape[1:] == (32, size, 32 if mode == "same" else 30)


@pytest.mark.parametrize(
    ("logged", "meant"),
    [
        ("conv -c 4 -k 3 -g 2 -m trans", "conv -c 4 -k 6 -g 2 -m trans"),
        ("CBAInfer -F 2 -m 1", "CBAInfer -F 2 -M 1"),
        ("bnorm -F 1 -s 1", "bnorm -F 1 -r 1"),
        ("bnorm -F 1 -r 1 -I 0", "bnorm -F 1 -r 1"),
        ("bnorm -F 0 -b 1 -r 1", "bnorm -F 0 -b 1 -s 1"),
        ("pool -F 0", "pool -F 2"),
        ("lrn -m 1", "lrn -m cross"),
    ],
)
def test_the_loggers_dialect(logged, meant):
    assert problems_of(logged, logged=True) == problems_of(meant)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("conv -n", "-n/--batchsize needs a value"),
        ("conv -n 0", "-n/--batchsize cannot be '0'"),
        ("conv -n 1_0", "-n/--batchsize cannot be '1_0'"),
        ("conv -n 99999999999", "-n/--batchsize cannot be"),
        ("conv --batchsiz 1", "did you mean '--batchsize'"),
        ("conv -Q 1", "no flag '-Q'"),
        ("conv -g 2", "-g/--group_count"),
        ("conv -Z 1", "-Z/--tensor_vect '1' cannot be honoured"),
        ("conv -d x.bin", "-d/--in_data 'x.bin' cannot be honoured"),
        ("conv -I NDHWC", "-I/--in_layout"),
        ("conv -_ 3 -! 0", "-!/--in_d"),
        ("conv -m trans -Y 1", "-Y/--trans_output_pad_h"),
        ("convint8 -F 2", "-F/--forw"),
        ("bnorm -A 2", "-A/--alpha"),
        ("pool -W 2x3x8", "-W/--input"),
        ("pool -W 2x3x8x8,0x0x0x0", "overlap"),
        ("pool -W 1x1x4x4x4 -Z 0", "-Z/--win_d"),
        ("pool -O 1x1x1x1", "-O/--output"),
        ("activ -m gleu", "-m/--mode"),
        ("activ -m 2 -A nan", "-A/--alpha"),
        ("rnn -n 1,2 -k 2", "-n/--batchsize"),
        ("rnn -k 2000000000", "more than"),
        ("rnn -c 1 -F 2", "-c/--fwdtype"),
        ("ctc -m 0", "-m/--apply_softmax_layer"),
        ("ctc -l 30", "-l/--label_len"),
        ("convf16", "did you mean 'convfp16'"),
    ],
)
def test_an_error_names_the_flag(command, message):
    with pytest.raises(dnn.InvalidArgumentError, match=re.escape(message)):
        parse_command(command)


def test_a_flag_without_effect_is_noted():
    [note] = parse_command("conv -Y 1 -p 1 -n 100").notes
    assert note.startswith("-Y/--trans_output_pad_h has no effect")
    assert parse_command("conv --in_d 0 --fil_d 0 --conv_stride_d 0 --dilation_d 0").notes == ()


def test_the_nearest_command_says_how_it_differs():
    x, each = dnn.TensorSpec((2, 3, 4, 4), "float32"), dnn.TensorSpec((3,), "float32")
    problem = HOST.problem("batch_norm_inference", x, dnn.BatchNorm(*[each] * 4, epsilon=0.1))
    assert str(format_command(problem)).endswith(" # differs in epsilon")
    ceiling = dnn.PoolingDescriptor("max", 3, 2, ceil_mode=True)
    for problem in HOST.problem("pool", x, ceiling), HOST.problem("matmul", x, x):
        with pytest.raises(dnn.UnsupportedError):
            format_command(problem)


def test_log_commands_records_each_call_for_replay(support, cli, capsys, tmp_path):
    x, w = (support.device.to_device(np.ones(s, "float32")) for s in [(1, 2, 5, 5), (3, 2, 3, 3)])
    logits = support.device.to_device(np.ones((6, 2, 4), "float32"))
    conv = dnn.ConvolutionDescriptor(padding=1)
    support.convolve(x, w, conv)
    assert "MIOpenDriver" not in capsys.readouterr().err

    logging = support.with_config(log_commands=True)
    logging.convolve(x, w, conv)
    logging.plan(logging.problem("convolve", x, w, conv))(x, w)
    logging.concatenate([x, x])
    logging.ctc_loss(logits, [1, 2, 3], [2, 1], [6, 4])
    (tmp_path / "calls.log").write_text(capsys.readouterr().err)
    report = cli("replay calls.log --dry-run --json").json
    assert {each["command"]: each["calls"] for each in report["problems"]} == {
        "conv -n 1 -c 2 -H 5 -W 5 -k 3 -y 3 -x 3 -p 1 -q 1 -F 1": 2,
        "ctc -n 2 -c 3 -k 6,4 -l 2,1": 1,
    }
    assert report["outside_interface"] == {"concatenate": 1}


@pytest.mark.parametrize(
    ("command", "same"),
    [
        ("convfp32 -n 2", "conv -n 2"),
        ("CAInferfp16 -J 5", "CBAInferfp16 -F 5"),
        ("CBAInfer -J 4 -z same -u 2 -v 2", "CBAInfer -F 4 -u 2 -v 2"),
        ("activ -m 10 -A 0 -B 6", "activ -m 7 -A 6"),
        ("rnn -w 3", "rnn"),
        ("pool -M 0 -n 2 -c 3 -H 8 -W 6 -y 2 -x 2 -v 2 -u 1", "pool -W 2x3x8x6 -y 2 -x 2 -v 2"),
        ("pool -F 1 -c 4 -H 9 -W 9", "pool -F 1 -W 100x4x9x9"),
        ("poolfp16 -W 9", "poolfp16 -W 100x3x32x9"),
        ("pool -d 3 -n 1 -c 2 -D 4 --in_h 5 -W 6 -Z 2 -m avg", "pool -W 1x2x4x5x6 -Z 2 -m avg"),
    ],
)
def test_other_releases_spellings(command, same):
    assert parse_command(command).jobs == parse_command(same).jobs


def test_an_activation_that_miopen_lacks_is_read_by_name_but_never_printed():
    [job] = parse_command("activ -m gelu_tanh -F 1").jobs
    assert job.problem.activation == dnn.Activation("gelu_tanh")
    with pytest.raises(dnn.UnsupportedError, match="MIOpenDriver has no activation gelu_tanh"):
        format_command(job)


def test_a_clamp_is_read_where_we_have_its_activation():
    [job] = parse_command("activ -m 10 -A -2 -B 2 -F 1").jobs
    assert job.problem.activation == dnn.Activation("band_pass", 2)
    with pytest.raises(dnn.InvalidArgumentError, match="-m/--mode: a clamp must be"):
        parse_command("activ -m 10 -A 1 -B 2")


@pytest.mark.parametrize(
    "command",
    [
        *(f"conv {flag}" for flag in ("-M -1", "-& 3", "-N 1", "-G 1", "-C cache", "-~ 2", "-r 1")),
        *("bnorm -& 4", "CBAInfer -D graph", "pool -l dumps", "rnn -a 1", "ctc -v 0", "ctc -o 1"),
    ],
)
def test_a_flag_that_changes_nothing_about_the_problem_is_accepted_with_a_note(command):
    base, flag, _ = command.split()
    parsed = parse_command(command)
    assert parsed.jobs == parse_command(base).jobs
    assert [note.startswith(f"{flag}/") and "no effect" in note for note in parsed.notes] == [True]
