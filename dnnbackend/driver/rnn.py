"""The `rnn` and `rnn_seq` commands: recurrent networks."""

import itertools

import attrs

from dnnbackend.driver import flags
from dnnbackend.driver.command import Job
from dnnbackend.driver.flags import SIZE, SWITCH, Family, Flag, Given, Values, inert, shown
from dnnbackend.driver.lengths import LIST_LIMIT, read_list, unless_full, write_list
from dnnbackend.ops.rnn import RnnProblem, rnn_backward, rnn_forward
from dnnbackend.ops.rnn_descriptor import RnnCell, RnnDescriptor
from dnnbackend.runtime.dtypes import DType, float16, float32
from dnnbackend.runtime.spec import Shape, TensorSpec

_LAYERS = flags.integer(1, 1024)  # bounded, because parsing lists every layer's parameters
_SEED_HALF = flags.integer(-(2**31), 2**32 - 1)  # logged as unsigned; the driver reads it as signed


def _conjugate(descending: Shape) -> Shape:
    """Converts per-step batch sizes to per-sample lengths, or the reverse. Neither may increase."""
    counts: list[int] = []
    for count in range(len(descending), 0, -1):
        counts += [count] * (descending[count - 1] - len(counts))
    return tuple(counts)


def _is_descending(entries: Shape) -> bool:
    return all(first >= second for first, second in itertools.pairwise(entries))


def _sequence(shape: Shape, dtype: DType, *, batch_major: bool) -> TensorSpec:
    steps, _, size = shape
    return TensorSpec(shape, dtype, (size, steps * size, 1) if batch_major else None)


def _read_network(
    given: Given, x: TensorSpec, lengths: Shape | None, *, batch_major: bool
) -> list[Job]:
    dropout = given["dropout"] if given["use_dropout"] else 0.0
    seed = 0
    if dropout:
        seed = ((given["seed_high"] % 2**32) << 32) | (given["seed_low"] % 2**32)
    rnn = RnnDescriptor(
        given["mode"],
        x.shape[2],
        given["hid_h"],
        given["num_layer"],
        bidirectional=bool(given["bidirection"]),
        bias=bool(given["bias"]),
        skip_input=bool(given["inputmode"]),
        dropout=dropout,
    )
    training = not given["fwdtype"]
    mask = given["forw"] or (7 if training else 1)
    if mask > 1 and not training:
        raise given.error("fwdtype", "inference has no backward pass")
    params = TensorSpec((rnn.parameter_count,), x.dtype)
    stateless = rnn_forward(x, params, None, None, rnn, training)
    y = _sequence(stateless.y.shape, x.dtype, batch_major=batch_major)
    h, c = stateless.h, stateless.c
    problems = [attrs.evolve(stateless, y=y, h0=h, c0=c)] if mask & 1 else []
    if mask > 1:  # our backward pass gives the gradients of data and weights at once
        problems.append(attrs.evolve(rnn_backward(x, params, h, c, y, y, h, c, rnn, None), dx=x))
    return [Job(problem, unless_full(lengths, x.shape[0]), seed=seed) for problem in problems]


def _read_rnn(given: Given, dtype: DType) -> list[Job]:
    batches = read_list(given, "batchsize", given["seq_len"])
    if not _is_descending(batches) or batches[0] > LIST_LIMIT:
        raise given.error("batchsize", f"it must not increase, or exceed {LIST_LIMIT:,}")
    x = TensorSpec((len(batches), batches[0], given["in_h"]), dtype)
    return _read_network(given, x, _conjugate(batches), batch_major=False)


def _read_rnn_seq(given: Given, dtype: DType) -> list[Job]:
    steps, batch, batch_major = given["seq_len"], given["batch_size"], given["io_layout"] == 3
    lengths = read_list(given, "seq_len_array", batch) if given["seq_len_array"] else None
    if lengths and max(lengths) > steps:
        raise given.error("seq_len_array", f"{max(lengths)} is more than -k/--seq_len, {steps}")
    x = _sequence((steps, batch, given["in_vec"]), dtype, batch_major=batch_major)
    return _read_network(given, x, lengths, batch_major=batch_major)


def write(problem: RnnProblem, job: Job) -> tuple[Family, Values]:
    rnn, (steps, batch, size), lengths = problem.rnn, problem.x.shape, job.lengths
    values = {
        "seq_len": steps,
        "hid_h": rnn.hidden_size,
        "num_layer": rnn.num_layers,
        "mode": str(rnn.cell),
        "bidirection": int(rnn.bidirectional),
        "bias": int(rnn.bias),
        "inputmode": int(rnn.skip_input),
        "use_dropout": int(rnn.dropout > 0),
        "dropout": rnn.dropout,
        "seed_low": job.seed % 2**32,
        "seed_high": (job.seed % 2**64) >> 32,
        "fwdtype": int(problem.kind == "inference"),
        "forw": 6 if problem.kind == "backward" else 1,
    }
    x = problem.x
    batch_major = not x.is_packed() and x == _sequence(x.shape, x.dtype, batch_major=True)
    is_packable = not lengths or (
        _is_descending(lengths) and lengths[0] == steps and lengths[-1] > 0
    )
    if is_packable and not batch_major:
        batches = write_list(_conjugate(lengths)) if lengths else (batch,)
        return RNN, {**values, "batchsize": batches, "in_h": size}
    values |= {"batch_size": batch, "in_vec": size, "io_layout": 3 if batch_major else 2}
    return RNN_SEQ, {**values, "seq_len_array": lengths or ()}


_NETWORK_FLAGS = (
    shown("H", "hid_h", 32, SIZE, "hidden size"),
    shown("l", "num_layer", 1, _LAYERS, "layers"),
    shown("m", "mode", "tanh", flags.choice(*map(str, RnnCell)), "relu, tanh, lstm or gru"),
    Flag("r", "bidirection", "0", SWITCH, "run in both directions"),
    Flag("b", "bias", "0", SWITCH, "have biases"),
    Flag("p", "inputmode", "0", SWITCH, "0 linear, 1 skip the first layer's input weights"),
    Flag("U", "use_dropout", "0", SWITCH, "drop out between layers"),
    Flag("P", "dropout", "0", flags.real, "the dropout rate"),
    Flag("L", "seed_low", "0", _SEED_HALF, "the low half of dropout's seed"),
    Flag("M", "seed_high", "0", _SEED_HALF, "the high half"),
    Flag("c", "fwdtype", "0", SWITCH, "0 training, 1 inference"),
    shown("F", "forw", 0, flags.integer(0, 7), "1 forward; 2, 4 or 6 backward; 0 all"),
    *flags.control_flags(1),
    inert("a", "rnnalgo", "0", "the backend chooses the algorithm", flags.COUNT),
    inert("f", "datatype", "1", "the command's name gives the type, as in rnnfp16", flags.COUNT),
    flags.DUMP_OUTPUT,
)

RNN = Family(
    "a recurrent network, with a batch size for each step",
    {"rnn": float32, "rnnfp16": float16},
    (
        shown("n", "batchsize", 4, flags.integers(1), "each step's batch size; the last repeats"),
        shown("k", "seq_len", 1, SIZE, "steps"),
        shown("W", "in_h", 32, SIZE, "input size"),
        *_NETWORK_FLAGS,
        inert("q", "use_padding", "0", "sequences are always padded", SWITCH),
    ),
    _read_rnn,
)

RNN_SEQ = Family(
    "a recurrent network, with a length for each sample",
    {"rnn_seq": float32, "rnn_seqfp16": float16},
    (
        shown("n", "batch_size", 4, SIZE, "batch size"),
        shown("k", "seq_len", 10, SIZE, "steps"),
        Flag("K", "seq_len_array", "", flags.integers(0), "each sample's length; the last repeats"),
        shown("W", "in_vec", 32, SIZE, "input size"),
        Flag("I", "io_layout", "1", flags.integer(1, 3), "1 or 2 time-major, 3 batch-major"),
        *_NETWORK_FLAGS,
    ),
    _read_rnn_seq,
)
