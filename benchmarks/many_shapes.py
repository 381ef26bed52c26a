"""Convolves 10,000 distinct shapes, and checks that host and device memory level off.

python benchmarks/many_shapes.py [--backend NAME] [--shapes N]

It exits with 1 when the second half of the run still grows.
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


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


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
    print("| Shapes | Host, MiB | Device pool, MiB |\n|---|---|---|")

    usage = []
    for part in np.array_split(np.random.default_rng(0).permutation(10_000)[: args.shapes], 10):
        for height, width in zip(part // 100 + 1, part % 100 + 1, strict=True):
            support.convolve(flat[: 4 * height * width].reshape((1, 4, height, width)), w, conv)
        device.synchronize()
        gc.collect()
        usage.append(
            (resident_bytes(), device.allocator.current_bytes + device.allocator.cached_bytes)
        )
        host, pool = usage[-1]
        print(
            f"| {len(usage) * args.shapes // 10} | {host / MIB:.0f} | {pool / MIB:.1f} |",
            flush=True,
        )
    bounded = all(np.max(usage[5:], axis=0) - np.max(usage[:5], axis=0) < ALLOWED_GROWTH)
    verdict = "met" if bounded else "MISSED"
    print(f"\nless than {ALLOWED_GROWTH // MIB} MiB of growth in the second half: {verdict}")
    return 0 if bounded else 1


if __name__ == "__main__":
    sys.exit(main())
