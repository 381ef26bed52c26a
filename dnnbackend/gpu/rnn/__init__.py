"""Gives a vendor's RNN our semantics, so that it sees only its best-trodden case.

The vendor gets packed sequences, longest first, none of them empty, and its own parameter layout.
With dropout it runs one layer at a time between our masks, which are the same on every backend.
"""

from dnnbackend.gpu.rnn.adapter import rnn_runner
from dnnbackend.gpu.rnn.vendor import Pointers, VendorRnn

__all__ = ["Pointers", "VendorRnn", "rnn_runner"]
