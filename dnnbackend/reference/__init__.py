"""The NumPy backend: the default, and the oracle that every other runner is held to."""

from dnnbackend.reference.support import ReferenceSupport

__all__ = ["ReferenceSupport"]
