"""`DnnSupport`, the one interface: `Backend` holds its hooks, and `interface` its operations."""

from dnnbackend.support.interface import DnnSupport

__all__ = ["DnnSupport"]
