"""The reference backend's runners."""

import math
from collections.abc import Iterable, Iterator

import numpy

from dnnbackend.errors import OutOfMemoryError
from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.bias import BiasGradientProblem
from dnnbackend.ops.composite import CompositeProblem
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import ALL_FEATURES, Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.tensor import ElementwiseProblem, FillProblem, TransformProblem
from dnnbackend.planning.host_copies import host_copy_runners
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.reference.formulas import evaluate
from dnnbackend.reference.gemm import gemm_runner
from dnnbackend.runtime.dtypes import DType, accumulator, float64, store
from dnnbackend.support import DnnSupport


def _formula(name: str, problem: Problem, dtype: DType, last_resort: bool = False) -> Runner:
    def launch(call: Call) -> None:
        try:
            results = evaluate(problem, vars(call), dtype)
        except OutOfMemoryError:
            raise
        except MemoryError as error:  # NumPy's says what it was asked for
            nbytes = math.prod(getattr(error, "shape", (0,))) * dtype.itemsize
            raise OutOfMemoryError(nbytes, "the host") from None
        for output, values in results.items():
            store(numpy.asarray(getattr(call, output)), values)

    return Runner(name, launch, handles=ALL_FEATURES, deterministic=True, last_resort=last_resort)


def _direct(problem: Problem) -> Runner:
    """The oracle. It is slow, so even a lowering comes before it."""
    return _formula("direct", problem, float64, last_resort=True)


def _formulas(problem: Problem) -> Iterator[Runner]:
    yield _formula("numpy", problem, accumulator(problem.dtype))
    yield _direct(problem)


class ReferenceSupport(DnnSupport):
    """Runs everything on the CPU with NumPy. Each problem has the runner `direct`, the oracle."""

    name = "reference"
    priority = 0

    @property
    def version(self) -> str:
        return f"NumPy {numpy.__version__}"

    def convolution_runners(self, problem: ConvolutionProblem) -> Iterable[Runner]:
        return gemm_runner(problem), _direct(problem)

    def fused_convolution_runners(self, problem: FusedConvolutionProblem) -> Iterable[Runner]:
        return (_direct(problem),)

    def batch_norm_runners(self, problem: BatchNormProblem) -> Iterable[Runner]:
        return _formulas(problem)

    def pooling_runners(self, problem: PoolingProblem) -> Iterable[Runner]:
        return _formulas(problem)

    def lrn_runners(self, problem: LrnProblem) -> Iterable[Runner]:
        return _formulas(problem)

    def rnn_runners(self, problem: RnnProblem) -> Iterable[Runner]:
        return _formulas(problem)

    def matmul_runners(self, problem: MatmulProblem) -> Iterable[Runner]:
        return _formulas(problem)

    def bias_gradient_runners(self, problem: BiasGradientProblem) -> Iterable[Runner]:
        return _formulas(problem)

    def ctc_runners(self, problem: CtcProblem) -> Iterable[Runner]:
        # Sums of logarithms along a sequence need float64.
        return (_formula("direct", problem, float64),)

    def composite_runners(self, problem: CompositeProblem) -> Iterable[Runner]:
        return (_direct(problem),)

    def activation_runners(self, problem: ActivationProblem) -> Iterable[Runner]:
        return _formulas(problem)

    def elementwise_runners(self, problem: ElementwiseProblem) -> Iterable[Runner]:
        return _formulas(problem)

    def transform_runners(self, problem: TransformProblem) -> Iterable[Runner]:
        return *host_copy_runners(problem, "numpy"), _direct(problem)

    def fill_runners(self, problem: FillProblem) -> Iterable[Runner]:
        return *host_copy_runners(problem, "numpy"), _direct(problem)
