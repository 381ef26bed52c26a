"""Whole functions as one launch: traced into steps, rewritten by passes, and planned."""

from dnnbackend.programs.compiling import compile_program
from dnnbackend.programs.program import Program

__all__ = ["Program", "compile_program"]
