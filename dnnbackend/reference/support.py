"""The reference backend's runners."""

import math
from collections.abc import Iterable
from typing import Any

import numpy

from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.bias import BiasGradientProblem
from dnnbackend.ops.composite import CompositeProblem
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.pooling import WITH_DILATION, PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.tensor import (
    WITH_ANY_ARITHMETIC,
    ElementwiseProblem,
    FillProblem,
    TransformProblem,
)
from dnnbackend.ops.transposed_convolution import TransposedConvolutionProblem
from dnnbackend.planning.lowerings.host_copies import host_copy_runners
from dnnbackend.planning.runner import Launch, Runner
from dnnbackend.reference.fast import pointwise
from dnnbackend.reference.fast.batch_norm import batch_norm
from dnnbackend.reference.fast.blocks import formula_in_blocks
from dnnbackend.reference.fast.convolution import convolution_runners
from dnnbackend.reference.fast.ctc import ctc_loss
from dnnbackend.reference.fast.lstm import lstm_runners
from dnnbackend.reference.fast.pooling import pooling
from dnnbackend.reference.formulas.registry import has_formula
from dnnbackend.reference.runners import formula, host_runner
from dnnbackend.runtime.dtypes import accumulator, float64
from dnnbackend.support import DnnSupport

_MAX_IDLE_TAPS = 2**21  # the formula visits every tap of a window, in the padding too


def _direct(problem: Problem) -> Runner:
    """The oracle. It defines every feature. It is slow, so it ranks after the lowerings."""
    launch = formula(problem, float64)
    return host_runner("direct", launch, handles=problem.features, last_resort=True)


def _numpy(
    problem: Problem, launch: Launch | None = None, **declared: Any
) -> tuple[Runner, Runner]:
    """The runner `numpy`, by default the formula in the accumulator's type, and the oracle."""
    if launch is not None:
        return host_runner("numpy", launch, **declared), _direct(problem)
    launch = formula(problem, accumulator(problem.dtype))
    return host_runner("numpy", launch, handles=problem.features), _direct(problem)


class ReferenceSupport(DnnSupport):
    """Runs everything on the CPU with NumPy. Each problem has the runner `direct`, the oracle."""

    name = "reference"
    priority = 0

    @property
    def version(self) -> str:
        return f"NumPy {numpy.__version__}"

    def default_runners(self, problem: Problem) -> Iterable[Runner]:
        return _numpy(problem) if has_formula(problem) else ()

    def convolution_runners(self, problem: ConvolutionProblem) -> Iterable[Runner]:
        return *convolution_runners(problem, self.config), _direct(problem)

    def fused_convolution_runners(self, problem: FusedConvolutionProblem) -> Iterable[Runner]:
        return (_direct(problem),)

    def transposed_convolution_runners(
        self, problem: TransposedConvolutionProblem
    ) -> Iterable[Runner]:
        return (_direct(problem),)

    def batch_norm_runners(self, problem: BatchNormProblem) -> Iterable[Runner]:
        return _numpy(problem, batch_norm(problem))

    def pooling_runners(self, problem: PoolingProblem) -> Iterable[Runner]:
        window = problem.pooling.window
        if math.prod(window) - math.prod(map(min, window, problem.x.shape[2:])) > _MAX_IDLE_TAPS:
            raise UnsupportedError(f"a window may exceed x by at most {_MAX_IDLE_TAPS:,} elements")
        return _numpy(problem, pooling(problem), handles=WITH_DILATION)

    def lrn_runners(self, problem: LrnProblem) -> Iterable[Runner]:
        return _numpy(problem, formula_in_blocks(problem, problem.x, (0,)))

    def rnn_runners(self, problem: RnnProblem) -> Iterable[Runner]:
        return *lstm_runners(problem), *_numpy(problem)

    def matmul_runners(self, problem: MatmulProblem) -> Iterable[Runner]:
        return _numpy(problem)

    def bias_gradient_runners(self, problem: BiasGradientProblem) -> Iterable[Runner]:
        return _numpy(problem)

    def ctc_runners(self, problem: CtcProblem) -> Iterable[Runner]:
        return _numpy(problem, ctc_loss(problem))

    def composite_runners(self, problem: CompositeProblem) -> Iterable[Runner]:
        return (_direct(problem),)

    def activation_runners(self, problem: ActivationProblem) -> Iterable[Runner]:
        return _numpy(problem, pointwise.activation(problem))

    def elementwise_runners(self, problem: ElementwiseProblem) -> Iterable[Runner]:
        return _numpy(problem, pointwise.elementwise(problem), handles=WITH_ANY_ARITHMETIC)

    def transform_runners(self, problem: TransformProblem) -> Iterable[Runner]:
        return *host_copy_runners(problem, "numpy"), _direct(problem)

    def fill_runners(self, problem: FillProblem) -> Iterable[Runner]:
        return *host_copy_runners(problem, "numpy"), _direct(problem)
