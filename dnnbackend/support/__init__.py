"""`DnnSupport`, the one interface: `Backend` holds its hooks, and `Operations` its methods."""

from dnnbackend.support.interface import DnnSupport

__all__ = ["DnnSupport"]
