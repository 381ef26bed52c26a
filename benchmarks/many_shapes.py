"""Convolves 10,000 distinct shapes, and checks that host and device memory level off.

python benchmarks/many_shapes.py [--backend NAME] [--shapes N]

It exits with 1 if memory still grows in the second half of the run.
"""

import argparse
import gc
import os
import sys
from pathlib import Path

import numpy as np

import dnnbackend as dnn

MIB = 1 << 20
ALLOWED_GROWTH = 32 * MIB


def resident_bytes() -> list[int]:
    """The resident bytes of the heap, and of mapped files such as the libraries' kernels."""
    resident, of_files = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return [pages * os.sysconf("SC_PAGE_SIZE") for pages in (resident - of_files, of_files)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend")
    parser.add_argument("--shapes", type=int, default=10_000, metavar="N")
    args = parser.parse_args()
    if not 10 <= args.shapes <= 10_000:
        parser.error("--shapes must be from 10 to 10000")
    support = dnn.get_backend(args.backend)
    device, conv = support.device, dnn.ConvolutionDescriptor()
    flat, w = (device.to_device(np.ones(shape, np.float32)) for shape in [40_000, (4, 4, 1, 1)])
    print(f"{support.version} on {device.name}\n")
    print("| Shapes | Heap, MiB | Mapped files, MiB | Device pool, MiB |\n|---|---|---|---|")

    usage = []
    for part in np.array_split(np.random.default_rng(0).permutation(10_000)[: args.shapes], 10):
        for height, width in zip(part // 100 + 1, part % 100 + 1, strict=True):
            support.convolve(flat[: 4 * height * width].reshape((1, 4, height, width)), w, conv)
        device.synchronize()
        gc.collect()
        pool = device.allocator.current_bytes + device.allocator.cached_bytes
        usage.append([*resident_bytes(), pool])
        cells = " | ".join(f"{nbytes / MIB:.1f}" for nbytes in usage[-1])
        print(f"| {len(usage) * args.shapes // 10} | {cells} |", flush=True)
    bounded = all(np.max(usage[5:], axis=0) - np.max(usage[:5], axis=0) < ALLOWED_GROWTH)
    verdict = "met" if bounded else "MISSED"
    print(f"\nless than {ALLOWED_GROWTH // MIB} MiB of growth in the second half: {verdict}")
    return 0 if bounded else 1


if __name__ == "__main__":
    sys.exit(main())
