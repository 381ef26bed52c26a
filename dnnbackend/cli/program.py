"""Dispatches to a subcommand, and turns its result or exception into an exit status."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import dnnbackend
from dnnbackend.cli.terminal import complain
from dnnbackend.errors import DnnError, InvalidArgumentError

# Each module has `add_arguments` and `run`. Only the chosen one is imported.
_SUBCOMMANDS = {
    "info": ("cli.info", "show the backends, their devices and the configuration"),
    "replay": ("cli.replay", "run the problems of logs, and show where the time goes"),
    "tune": ("cli.tune", "fill the tuning store for the problems of logs"),
    "tuning": ("cli.tuning", "list, export, import or clear the tuning store"),
    "conform": ("conformance.command", "check a backend against the conformance suite"),
    "check": ("cli.check", "test and time a backend, and write one report"),
}
_ASKS_FOR_HELP = "-h", "--help", "help"
_LISTED = "\n".join(f"  {name:<11}{summary}" for name, (_, summary) in _SUBCOMMANDS.items())
_HELP = f"""\
usage: dnnbackend COMMAND [ARGUMENTS]

Runs MIOpenDriver's commands and logs on any backend, verified and timed.

commands:
  OPERATION  run one problem, given in MIOpenDriver's flags:
             conv, CBAInfer, bnorm, pool, lrn, activ, rnn, rnn_seq, ctc,
             softmax, layernorm, t5layernorm, groupnorm, reduce
             (a suffix gives the type, as in convfp16, convbfp16 and convint8)
{_LISTED}

options:
  -h, --help  show this help; after a command, that command's
  --version   show the version

examples:
  dnnbackend convfp16 -n 8 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1
  dnnbackend replay model.log --html report.html"""

REFUSED, INTERRUPTED, BROKEN_PIPE = 2, 130, 141


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InvalidArgumentError(f"{message}; see `{self.prog} --help`")


def _run(words: Sequence[str]) -> int:
    if len(words) == 1:  # a pasted command may have come in quotes
        words = words[0].split()
    if len(words) > 1 and words[0] in _ASKS_FOR_HELP:
        words = [*words[1:], "--help"]
    if not words or words[0] in _ASKS_FOR_HELP:
        print(_HELP, file=sys.stdout if words else sys.stderr)
        return 0 if words else REFUSED
    if list(words) == ["--version"]:
        print("dnnbackend", dnnbackend.__version__)
        return 0
    if words[0] not in _SUBCOMMANDS:
        from dnnbackend.cli import operation

        return operation.run(words, _SUBCOMMANDS)
    path, summary = _SUBCOMMANDS[words[0]]
    module = importlib.import_module(f"dnnbackend.{path}")
    parser = Parser(prog=f"dnnbackend {words[0]}", description=f"{summary.capitalize()}.")
    module.add_arguments(parser)
    try:
        arguments = parser.parse_args(words[1:])
    except SystemExit:  # after --help
        return 0
    return int(module.run(arguments))


def _show_warning(message: Warning | str, *origin: object, **more: object) -> None:
    complain(f"warning: {message}")


def _drop_unwritten_output() -> None:
    """Discards output that cannot be flushed, or Python would retry at exit and print an error."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(words: Sequence[str] | None = None) -> int:
    """Runs the `dnnbackend` command. Errors are printed to stderr instead of being raised.

    Args:
        words: The arguments, without the program's name. By default, `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success; 1 if a problem or a check failed; 2 if an argument, a file
        or the configuration was refused; 130 after Ctrl-C; 141 if the output pipe was closed.
    """
    if sys.stdout is None or sys.stderr is None:  # closed: nothing could be reported
        return REFUSED
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = _run(sys.argv[1:] if words is None else words)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        return BROKEN_PIPE
    except KeyboardInterrupt:
        complain("interrupted")
        return INTERRUPTED
    except (DnnError, OSError, MemoryError) as error:
        complain(f"error: {str(error) or 'out of memory'}")
        return REFUSED
    finally:
        _drop_unwritten_output()
