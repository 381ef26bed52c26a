"""Local response normalisation."""

from collections.abc import Iterator

from dnnbackend import Layout, Runner, UnsupportedError
from dnnbackend.extend import Slot
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.enums import Algorithm, Arg, Propagation
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Operands, Schedule, packed
from dnnbackend.ops.lrn import LrnProblem


def _image(schedule: Schedule, name: str) -> Slot:
    """The kernels take only two spatial axes."""
    slot = schedule[name]
    shape = slot.shape if slot.ndim == 4 else (*slot.shape[:2], -1, slot.shape[-1])
    return schedule.reshaped(slot, shape, may_copy=name in ("x", "dy"))


def _write(schedule: Schedule, problem: LrnProblem) -> None:
    lrn, x = problem.lrn, _image(schedule, "x")
    if not lrn.size % 2:
        raise UnsupportedError("oneDNN's even windows differ from ours")
    if x.shape[2:] == (1, 1):
        raise UnsupportedError("oneDNN mistakes a single position for a blocked layout")
    is_across = lrn.mode == "cross_channel"
    if is_across and problem.kind == "backward" and lrn.size not in (3, 5):
        raise UnsupportedError("oneDNN crashes on a window of 1, and gets wide ones wrong")
    algorithm = Algorithm.LRN_ACROSS_CHANNELS if is_across else Algorithm.LRN_WITHIN_CHANNEL
    image = packed(x, Layout.CHANNELS_LAST, "float32")
    settings = lrn.size, lrn.alpha, lrn.beta, lrn.bias
    is_forward = problem.kind == "forward"
    kind = Propagation.FORWARD_INFERENCE if is_forward else Propagation.FORWARD_TRAINING
    forward = schedule.describe("lrn_forward", kind, algorithm, image, image, *settings)
    if is_forward:
        return schedule.run(forward, {Arg.SRC: x}, {Arg.DST: _image(schedule, "y")})
    backward = schedule.describe("lrn_backward", algorithm, *[image] * 3, *settings, forward)
    x, saved = schedule.staged(x, Layout.CHANNELS_LAST), forward.format_of(Arg.WORKSPACE)
    workspace = schedule.room_for(saved)
    with schedule.scope():
        y = schedule.temporary(image.spec)
        schedule.run(forward, {Arg.SRC: x}, {Arg.DST: y, Arg.WORKSPACE: workspace})
    dy = _image(schedule, "dy")
    reads: Operands = {Arg.SRC: x, Arg.DIFF_DST: dy, Arg.WORKSPACE: workspace}
    schedule.run(backward, reads, {Arg.DIFF_SRC: _image(schedule, "dx")})


def runners(library: OneDnn, problem: LrnProblem) -> Iterator[Runner]:
    return offer(library, "onednn", problem, _write, ANY_STRIDES)
