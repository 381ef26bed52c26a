"""Devices, streams, memory and tensors: everything that knows nothing of DNN operations."""
