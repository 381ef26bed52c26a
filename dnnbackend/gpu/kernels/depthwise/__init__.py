"""Depthwise convolution, and that of other small groups, in all three directions."""

from dnnbackend.gpu.kernels.depthwise.runners import depthwise_runners, has_small_groups

__all__ = ["depthwise_runners", "has_small_groups"]
