"""Runs one job on one backend: verifies it and times it."""

from dnnbackend.cli.measure.outcome import Measurement, Outcome, Status
from dnnbackend.cli.measure.running import measure, planned

__all__ = ["Measurement", "Outcome", "Status", "measure", "planned"]
