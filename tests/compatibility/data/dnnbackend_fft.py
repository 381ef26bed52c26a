"""The reference backend, with one more algorithm: convolution by FFT."""

from collections.abc import Iterator

import numpy as np

import dnnbackend as dnn
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.reference import ReferenceSupport


def fft_convolve(x: np.ndarray, w: np.ndarray, conv: dnn.ConvolutionDescriptor) -> np.ndarray:
    """Correlation is a product of spectra. It wraps around, so only whole windows are kept."""
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *conv.padding])
    sizes, axes = x.shape[2:], range(2, x.ndim)
    spectrum_x = np.fft.rfftn(x, sizes, axes)
    spectrum_w = np.fft.rfftn(w.astype(np.float64), sizes, axes)
    y = np.fft.irfftn(np.einsum("nc...,kc...->nk...", spectrum_x, spectrum_w.conj()), sizes, axes)
    windows = zip(sizes, w.shape[2:], conv.stride, strict=True)
    return y[..., *(slice(0, size - window + 1, step) for size, window, step in windows)]


class FftSupport(ReferenceSupport):
    name = "fft"
    priority = -1  # installing it does not change what "auto" chooses

    def convolution_runners(self, problem: ConvolutionProblem) -> Iterator[dnn.Runner]:
        def launch(call: dnn.Call) -> None:
            y = fft_convolve(np.asarray(call.x), np.asarray(call.w), problem.conv)
            np.asarray(call.y)[...] = y

        if problem.kind == "forward":
            yield dnn.Runner(
                "fft",
                launch,
                handles={"padding", "asymmetric", "stride", "channels_last", "strided"},
                deterministic=True,
                traits={"fft", "non_finite"},  # one NaN reaches the whole image
            )
        yield from super().convolution_runners(problem)
