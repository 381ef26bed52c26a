"""The oneDNN backend, for CPUs. It uses only public names, as a plug-in would."""

from dnnbackend.onednn.support import OneDnnSupport

__all__ = ["OneDnnSupport"]
