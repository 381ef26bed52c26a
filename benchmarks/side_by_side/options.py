"""What the benchmarks' command lines share."""

import argparse
import ctypes
import os
import re

import torch

import dnnbackend as dnn


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def keep_freed_memory() -> None:
    """Makes malloc keep freed memory, as our pool does, or PyTorch would mmap each large result."""
    trim_threshold, mmap_max = -1, -4  # glibc's M_ constants
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(mmap_max, 0)
    mallopt(trim_threshold, 2**31 - 1)


def backend_to_time(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dnn.DnnSupport:
    """Opens `--backend` and creates `--out`. It exits unless PyTorch can be timed beside it."""
    try:
        support = dnn.get_backend(args.backend)
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
    except (dnn.DnnError, OSError) as error:
        parser.error(str(error))
    if support.device.is_simulated:
        parser.error("the device is simulated, so its times would mean nothing")
    if not support.device.is_host:
        if not torch.cuda.is_available():
            parser.error(f"this PyTorch has no GPU; install its build for {support.name}")
        # Without these, PyTorch copies tensors to channels-first before it calls MIOpen.
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM", "1")
    return support
