"""State that a forward pass keeps for its backward pass, in a format of the runner's own."""

from typing import NamedTuple

import attrs

from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.tensor import Tensor


class Origin(NamedTuple):
    """The backend's runner that wrote a reserve, and the type that it ran in."""

    backend: str
    algorithm: str
    dtype: DType


@attrs.define(eq=False, repr=False)
class ReserveBase:
    """The launch value `reserve`. `memory` has the runner's `reserve_bytes`."""

    origin: Origin = attrs.field(init=False)
    memory: Tensor = attrs.field(init=False)

    def begin(self, origin: Origin, memory: Tensor) -> None:
        """Called just before the forward launch, when nothing can refuse it any more."""
        self.origin, self.memory = origin, memory
