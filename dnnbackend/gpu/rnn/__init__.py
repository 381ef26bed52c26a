"""Adapts a vendor's RNN to our semantics, while using only its most common, best-tested case.

The vendor gets packed sequences, longest first, none of them empty, and its own parameter layout.
With dropout it runs one layer at a time, and we apply the masks in between, so that they are the
same on every backend.
"""

from dnnbackend.gpu.rnn.adapter import rnn_runner
from dnnbackend.gpu.rnn.vendor import Pointers, VendorRnn

__all__ = ["Pointers", "VendorRnn", "rnn_runner"]
