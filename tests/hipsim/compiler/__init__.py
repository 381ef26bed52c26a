"""Compiles GPU kernels for the CPU. It starts once per kernel, so it imports little."""
