"""Every kernel of ours, through the real compiler for each GPU. None of that code is run."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dnnbackend as dnn
from dnnbackend.conformance.anchors import dtypes_of, typical
from dnnbackend.ops.activation import ActivationMode
from tests.helpers import KINDS, convolution, spec

from . import control
from .install import build, targets

pytestmark = pytest.mark.skipif(control.release() != "7.2", reason="needs the simulated ROCm 7.2")

ARCHITECTURES = (*targets.ARCHITECTURES, "gfx950")


def problems(support):
    for operation in support.OPERATIONS:
        if "convolve" not in operation and operation != "rnn_backward":
            yield from (typical(operation, dtype).problem for dtype in dtypes_of(operation))
    image = spec(2, 8, 40, 40, dtype="float16", layout="channels_last")
    yield support.problem("pool", image, dnn.PoolingDescriptor("average", 40))
    yield support.problem("convolve_backward_bias", spec(64, 8, 40, 40))
    for shape in (2, 25001), (64, 577), (2, 21, 64, 64), (1, 1100, 64):
        labels = spec(shape[0], *shape[2:], dtype="int64")
        yield support.problem("cross_entropy", spec(*shape), labels, smoothing=0.1)
    yield support.problem("layer_norm_backward", *[spec(4096, 96)] * 2, spec(96), spec(96))
    yield support.problem("transform", image.like((2, 32, 40, 40)), layout="channels_first")
    yield support.problem("transform", spec(2**16, 2**16, dtype="int8"), dtype="bfloat16")
    yield from (support.problem("activate_backward", *[image] * 3, mode) for mode in ActivationMode)
    yield from (support.problem(name, image, 1, mode="reflect") for name in ("pad", "pad_backward"))
    yield support.problem("attention", spec(1, 2, 1, 8), *[spec(1, 2, 300, 8)] * 2)
    yield support.problem("attention", *[spec(1, 2, 70, 255)] * 3)
    yield convolution(support, KINDS[1], (2, 8, 9, 9), (8, 8, 3, 3), "bfloat16")
    for kind, layout in zip(KINDS, (*dnn.Layout, "channels_last"), strict=True):
        yield convolution(support, kind, (8, 8, 64, 64), (8, 1, 3, 3), "float16", layout, groups=8)


def gated(support, *operands):
    pairs = zip(operands[::2], operands[1::2], strict=True)
    return [support.elementwise("multiply", x, support.activate(g, "sigmoid")) for x, g in pairs]


def excited(support, x, w):
    return support.linear(support.linear(support.reduce("mean", x, 1), w, activation="relu"), w)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """A file of the sources that planning asks the device to compile, with each kernel's name."""
    asked = {}
    config = dnn.Config(denied_algorithms=["rocblas", "as_*", "fusion_*"])
    with dnn.get_backend("rocm", config=config) as support, pytest.MonkeyPatch.context() as patch:

        def note(source, name):
            asked.setdefault(source, []).append(name)
            return lambda *arguments: None

        patch.setattr(support.device, "kernel", note)
        support.device.stall(support.device.default_stream, 0)
        for problem in problems(support):
            for runner in support.runners(problem):
                if (
                    runner.name in ("kernel", "depthwise", "im2col", "recomputed_indices")
                    or problem.FAMILY == "rnn"
                ):
                    support.plan(problem, algorithm=runner.name)
        for count in 1, 3:  # a chain that takes several rows at once, and a bundle
            operands = [spec(2**13, 512, dtype="float16"), spec(512, dtype="float16")] * count
            support.compile(functools.partial(gated, support), *operands)
        support.compile(functools.partial(excited, support), spec(2, 9, 16), spec(16, 16))
    files = Path(dnn.__file__).parent.glob("gpu/**/*.cu")
    pattern = re.compile(r"KERNEL (?:CLUSTER )?(?:__launch_bounds__\(.*?\) |BOUNDS )?(\w+)\(")
    defined = {name for file in files for name in pattern.findall(file.read_text())}
    assert {name for names in asked.values() for name in names} == {*defined, "stall"}
    path = tmp_path_factory.mktemp("kernels") / "kernels.json"
    path.write_text(json.dumps([(source, names[0]) for source, names in asked.items()]))
    return path


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles(kernels, architecture):
    """Each source is compiled alone for one architecture, and in a batch for the others."""
    libraries = build.ensure_real_hiprtc(Path(os.environ["HIPSIM_HOME"]), targets.chosen_release())
    # It needs a newer C library than this machine may have, so Python runs on the one beside it.
    python = libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, sys.executable
    share = ARCHITECTURES.index(architecture), len(ARCHITECTURES)
    arguments = libraries / "libhiprtc.so.7", kernels, architecture, *map(str, share)
    outside = {name: value for name, value in os.environ.items() if name != "ROCM_PATH"}
    done = subprocess.run(
        [*python, Path(__file__).with_name("compile_for_real.py"), *arguments],
        env=outside | {"AMD_COMGR_CACHE": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.split()) == sorted(n for _, n in json.loads(kernels.read_text()))
