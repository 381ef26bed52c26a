"""Prints, as JSON, the first choice for the layers of real networks. Nothing is compiled or run.

So MIOpen's assembly solvers can be on offer, although the simulator cannot run them.
"""

import itertools
import json
import os

import dnnbackend as dnn
from tests.helpers import KINDS, convolution

# Input channels, size, filters, window and stride.
RESNET = [
    *[(3, 224, 64, 7, 2), (64, 56, 64, 1, 1), (64, 56, 64, 3, 1), (256, 56, 64, 1, 1)],
    *[(128, 56, 128, 3, 2), (256, 56, 512, 1, 2), (128, 28, 128, 3, 1), (256, 14, 1024, 1, 1)],
    *[(256, 14, 256, 3, 1), (512, 14, 512, 3, 2), (512, 7, 512, 3, 1), (2048, 7, 512, 1, 1)],
]
MOBILENET = [
    *[(3, 224, 32, 3, 2), (32, 112, 16, 1, 1), (16, 112, 96, 1, 1), (144, 56, 24, 1, 1)],
    *[(96, 14, 576, 1, 1), (320, 7, 1280, 1, 1), (960, 1, 240, 1, 1)],
]
CONVNEXT = [
    *[(3, 224, 96, 4, 4), (96, 56, 384, 1, 1), (96, 56, 192, 2, 2), (384, 14, 768, 2, 2)],
    (3072, 7, 768, 1, 1),
]
UNET_3D = [
    *[(1, 128, 32, 3, 1), (32, 128, 32, 3, 1), (32, 128, 64, 3, 2), (128, 32, 128, 3, 1)],
    *[(320, 8, 320, 3, 1), (32, 128, 64, 2, 2), (32, 128, 3, 1, 1)],
]
NETWORKS = [(RESNET + MOBILENET + CONVNEXT, 2, [1, 32]), (UNET_3D, 3, [2])]
# Channels, spatial sizes, channels in a group, window, stride and dilation.
SMALL_GROUPS = [
    *[(32, (112, 112), 1, 3, 1, 1), (144, (56, 56), 1, 5, 2, 1), (960, (33, 33), 1, 3, 1, 2)],
    *[(96, (56, 56), 1, 7, 1, 1), (768, (7, 7), 1, 7, 1, 1), (128, (56, 56), 1, 31, 1, 1)],
    *[(256, (250,), 1, 31, 1, 1), (512, (400,), 1, 87, 1, 2), (32, (32, 32, 32), 1, 5, 2, 1)],
    *[(128, (56, 56), 4, 3, 1, 1), (256, (56, 56), 8, 3, 2, 1)],
]
TYPES = ["float32", "float16", "bfloat16", "float64", "int8"]


def problems(support):
    for layers, axes, batches in NETWORKS:
        for layer, batch, dtype, layout, kind in itertools.product(
            layers, batches, TYPES, dnn.Layout, KINDS
        ):
            channels, size, filters, window, stride = layer
            shapes = (batch, channels, *[size] * axes), (filters, channels, *[window] * axes)
            options = {"padding": window // 2 if window % 2 else 0, "stride": stride}
            if dtype != "int8" or kind == "convolve":
                yield convolution(support, kind, *shapes, dtype, layout, **options)


def grouped_problems(support):
    for layer, dtype, layout, kind in itertools.product(SMALL_GROUPS, TYPES, dnn.Layout, KINDS):
        channels, sizes, width, window, stride, dilation = layer
        shapes = (8, channels, *sizes), (channels, width, *[window] * len(sizes))
        options = {"stride": stride, "dilation": dilation, "groups": channels // width}
        options["padding"] = "same"
        if dtype != "int8" or kind == "convolve":
            yield (p := convolution(support, kind, *shapes, dtype, layout, **options))
        if kind == "convolve":
            bias = dnn.TensorSpec([channels], "float32" if dtype == "int8" else dtype)
            yield support.problem("fused_convolve", p.x, p.w, p.conv, bias=bias, activation="silu")


def first_choice(support, problem):
    """The names of the runners that would do the convolution, the outermost first."""
    candidates = support._open().planner._candidates
    request, chain = support._open().planner._request(problem), []
    while request:
        first = next(candidates.feasible(request))
        chain.append(first.runner.name)
        inner = (step for step in first.steps if step.problem.FAMILY == "convolution")
        request = next(inner, None)
    return chain


if __name__ == "__main__":
    for switch in "GCN_ASM_KERNELS", "AMD_WINOGRAD_RXS_F2X3_G1":
        os.environ.pop(f"MIOPEN_DEBUG_{switch}", None)
    rocm = dnn.get_backend("rocm", config=dnn.Config())
    listed = *problems(rocm), *grouped_problems(rocm)
    print(json.dumps({str(each): first_choice(rocm, each) for each in listed}))
