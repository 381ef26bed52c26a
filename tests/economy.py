"""A pytest plug-in that cuts the interpreter's overhead, in workers and child processes too."""

import gc
import os
import sys


def pytest_configure():
    # Many container images switch bytecode off, and then each process compiles the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Otherwise glibc returns each large array to the kernel, and faults the next one in anew.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(128 << 20))
    gc.set_threshold(20_000)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of PyTorch
