"""ResNet-50 inference on a GPU: our eager calls beside PyTorch's, interleaved in one process.

python benchmarks/resnet50.py [--backend cuda|rocm] [--weights FOLDER | --random-weights]

It exits with 1 when the results differ or a target is missed.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import dnnbackend as dnn

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.torch_resnet50 import TorchResNet50, random_weights
from examples.resnet50 import ResNet50, load_model, load_photo

TARGET = 2.0


def median_seconds(
    contenders: list[Callable[[], object]], wait: Callable[[], None], rounds: int
) -> list[float]:
    """The wall time of one call from an idle device until it is idle again."""
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 5):
        for contender, times in zip(contenders, samples, strict=True):
            wait()
            start = time.perf_counter()
            contender()
            wait()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[5:]) for times in samples]


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["cuda", "rocm"])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--weights", type=Path, metavar="FOLDER")
    source.add_argument("--random-weights", action="store_true", help="needs no download")
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    torch.backends.cudnn.benchmark = True
    support = dnn.get_backend(args.backend or ["rocm", "cuda"])
    weights = random_weights() if args.random_weights else load_model(args.weights)[0]
    print(f"{support.device.name}; {support.version}; PyTorch {torch.__version__}")

    photo, exact = load_photo(), TorchResNet50(weights)
    want = exact(torch.from_numpy(photo)).numpy()
    single = ResNet50(support, weights)
    error = np.abs(single(single.put(photo)).numpy()[..., 0, 0] - want).max()
    print(f"float32 logits differ from PyTorch's on the CPU by at most {error:.1e}")
    passed = error <= 1e-3

    half = {"device": "cuda", "dtype": torch.float16, "memory_format": torch.channels_last}
    ours, theirs = ResNet50(support, weights, "float16", "channels_last"), exact.to(**half)
    print("\nfloat16, channels-last")
    print("| Batch | PyTorch eager | dnnbackend | Ratio | Logit error: PyTorch, dnnbackend |")
    print("|---|---|---|---|---|")
    for batch in 1, 32:
        photos = np.repeat(photo, batch, axis=0)
        peer = partial(theirs, torch.from_numpy(photos).to(**half))
        own = partial(ours, ours.put(photos))
        errors = [np.abs(y - want).max() for y in (peer().cpu().numpy(), own().numpy()[..., 0, 0])]
        slow, fast = median_seconds([peer, own], support.device.synchronize, args.rounds)
        passed &= slow / fast >= TARGET and errors[1] <= 0.01 * np.abs(want).max()
        print(
            f"| {batch} | {slow * 1e3:.2f} ms | {fast * 1e3:.2f} ms | {slow / fast:.2f}x "
            f"| {errors[0]:.3f}, {errors[1]:.3f} |"
        )
    print(f"\nright answers at {TARGET}x or more: {'met' if passed else 'MISSED'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
