"""The `dnnbackend` command. docs/command-line.md is its manual."""

from dnnbackend.cli.program import main

__all__ = ["main"]
