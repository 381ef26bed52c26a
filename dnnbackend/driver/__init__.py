"""MIOpenDriver's command format: commands to problems, and problems to commands."""

from dnnbackend.driver.command import Command, Controls, Job
from dnnbackend.driver.parsing import parse_command
from dnnbackend.driver.printing import Printed, format_command

__all__ = ["Command", "Controls", "Job", "Printed", "format_command", "parse_command"]
