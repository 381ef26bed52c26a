"""A function to compile, with the recipe for its random data."""

import math
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy

from dnnbackend.ops.activation import Activation
from dnnbackend.ops.batch_norm import BatchNorm
from dnnbackend.ops.convolution import ConvolutionDescriptor
from dnnbackend.ops.pooling import PoolingDescriptor
from dnnbackend.runtime.dtypes import Array, store
from dnnbackend.runtime.spec import TensorSpec

COMPILE = "compile"  # in reports, it has the place of an operation

# The first letter of a tensor's name says what it holds. Any other has normal data.
WEIGHTS = "w"  # scaled so that a product with them keeps the size of its input
POSITIVE = "p"  # far from 0, to divide by


def namespace(support: Any) -> dict[str, Any]:
    """The names that a function may use, besides those of its tensors."""
    descriptors = Activation, BatchNorm, ConvolutionDescriptor, PoolingDescriptor
    return {"support": support, **{each.__name__: each for each in descriptors}}


@attrs.frozen(repr=False)
class ProgramCase:
    """The function is kept as Python, so that a report shows it as a user would write it."""

    body: str
    arguments: Mapping[str, TensorSpec]
    constants: Mapping[str, TensorSpec] = attrs.field(factory=dict)
    freeze: bool = True
    seed: int = 0
    has_nan: bool = False  # in one element of the first argument

    @property
    def source(self) -> str:
        body = textwrap.indent(textwrap.dedent(self.body).strip(), "    ")
        return f"def function({', '.join(self.arguments)}):\n{body}"

    def __repr__(self) -> str:
        specs = {**self.arguments, **self.constants}
        tensors = "".join(f"\n{name}: {spec!r}" for name, spec in specs.items())
        settings = f"freeze={self.freeze}, seed={self.seed}, has_nan={self.has_nan}"
        return f"the program with {settings} of\n{self.source}{tensors}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def function(self, support: Any, constants: Mapping[str, Any]) -> Callable[..., Any]:
        names = {**namespace(support), **constants}
        exec(self.source, names)
        function: Callable[..., Any] = names["function"]
        return function

    def arrays(self, variant: int = 0) -> dict[str, Array]:
        """The contents of every argument and constant."""
        rng, arrays = numpy.random.default_rng([self.seed, variant]), dict[str, Array]()
        for name, spec in {**self.arguments, **self.constants}.items():
            values = rng.normal(size=spec.shape)
            if name.startswith(WEIGHTS):
                values /= math.sqrt(math.prod(spec.shape[1:]))
            elif name.startswith(POSITIVE):
                values = rng.uniform(0.5, 2, spec.shape)
            if self.has_nan and spec.size and not arrays:
                values.flat[rng.integers(spec.size)] = math.nan
            store(array := numpy.empty(spec.shape, spec.dtype), values)
            arrays[name] = array
        return arrays
