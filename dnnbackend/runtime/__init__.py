"""Devices, streams, memory and tensors. Nothing here depends on DNN operations."""
