"""MIOpen's handle, which holds its compiled kernels and the stream that it works on."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from dnnbackend.binding import Library, Owned
from dnnbackend.errors import LibraryError
from dnnbackend.locks import cached_property
from dnnbackend.planning.runner import Launch
from dnnbackend.rocm import api, install, messages, variables
from dnnbackend.rocm.allocator_callbacks import AllocatorCallbacks
from dnnbackend.rocm.api import Status
from dnnbackend.rocm.base_handle import BaseHandle
from dnnbackend.rocm.device import HipDevice
from dnnbackend.runtime.allocator import Allocator

# Any exception within MIOpen, such as a solver rejecting a type, becomes UNKNOWN_ERROR.
_REFUSALS = (Status.NOT_IMPLEMENTED, Status.UNSUPPORTED_OP, Status.UNKNOWN_ERROR)


def _destroy(miopen: Library, device: HipDevice, address: int) -> None:
    try:
        device.synchronize()  # the handle's kernels are unloaded with it
    finally:
        miopen.miopenDestroy(address)


def _rocblas_uses_atomics(deterministic: bool) -> bool:
    """MIOpen's RNN leaves rocBLAS at its default, which only this variable can change."""
    by_default = install.load().rocblas_version < (5,)
    if deterministic and by_default:  # never unset: MIOpen creates more rocBLAS handles later
        os.environ.setdefault(variables.ATOMICS, "0")
    return variables.is_on(variables.ATOMICS) if variables.ATOMICS in os.environ else by_default


class Handle(BaseHandle):
    """An MIOpen handle, which lives as long as any launch made from it.

    MIOpen caches prepared solutions under a key that may leave out determinism and TF32, so each
    combination of those settings needs its own handle.
    """

    def __init__(
        self, device: HipDevice, allocator: Allocator, deterministic: bool, allow_tf32: bool
    ) -> None:
        self.miopen = miopen = install.load().miopen
        self.deterministic, self.allow_tf32 = deterministic, allow_tf32
        self.uses_atomics = _rocblas_uses_atomics(deterministic)
        self.launches_made = 0  # MIOpen keeps the kernels of each until the handle is destroyed
        self._allocator_callbacks = AllocatorCallbacks(device, allocator)
        callbacks = self._allocator_callbacks.c_functions()
        stream = device.default_stream
        owned = device.bound(Owned)(
            "miopenHandle",
            lambda new: miopen.miopenCreateWithStream(new, stream.handle),
            device.bound(partial(_destroy, miopen, device)),
            callbacks,
        )
        miopen.miopenSetAllocator(owned, *callbacks, None)
        super().__init__(device, owned, stream, allocator)

    def renewed(self) -> "Handle":
        """A new handle with the same settings and empty caches."""
        return Handle(self.device, self.allocator, self.deterministic, self.allow_tf32)

    @property
    def is_repeatable(self) -> bool:
        """Whether MIOpen offers only deterministic convolutions."""
        return self.deterministic and not variables.overrides_determinism()

    @cached_property
    def has_tf32(self) -> bool:
        """Whether MIOpen has the attribute that allows or forbids TF32."""
        conv, attribute = self.create("ConvolutionDescriptor"), api.MATH_TYPE_ATTRIBUTE
        set_attribute = self.miopen.miopenSetConvolutionAttribute
        with contextlib.suppress(LibraryError):
            messages.with_error_reason(lambda: set_attribute(conv, attribute, api.MATH_IS_STRICT))
            return True
        return False

    def create(self, kind: str, *settings: Any) -> Owned:
        """An object from `miopenCreate<kind>`, which keeps its settings alive."""
        create = getattr(self.miopen, f"miopenCreate{kind}")
        destroy = getattr(self.miopen, f"miopenDestroy{kind}")
        return Owned(f"miopen{kind}", lambda new: create(new, *settings), destroy, *settings)

    def _set_stream(self, stream: int) -> None:
        self.miopen.miopenSetStream(self, stream)

    def _is_refusal(self, error: LibraryError) -> bool:
        return error.status in _REFUSALS

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        with super().planning(), self._allocator_callbacks.reraising_errors():
            yield

    def launch(self, enqueue: Launch, uses_rocblas: bool = False) -> Launch:
        self.launches_made += 1
        return super().launch(enqueue, uses_rocblas)
