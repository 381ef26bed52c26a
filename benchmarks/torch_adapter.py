"""Times a ResNet-50 training step with and without the PyTorch adapter, eager and captured.

python -m benchmarks.torch_adapter
"""

import copy
import statistics
import time
from collections.abc import Callable

import torch

import dnnbackend.torch
from benchmarks.torch_resnet50 import TorchResNet50

ROUNDS = 15


def milliseconds(function: Callable[[], object]) -> str:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times) * 1e3:.2f} ms"


def training(model: torch.nn.Module) -> tuple[str, str]:
    x = torch.randn(32, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)

    def step() -> None:
        model.zero_grad()
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            loss = model(x).mean()
        loss.backward()

    eager, graph = milliseconds(step), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return eager, milliseconds(graph.replay)


def main() -> None:
    support = dnnbackend.get_backend(["rocm", "cuda"])
    print(f"{support.device.name}; {support.version}; PyTorch {torch.__version__}")
    print("| float16, channels-last | Eager | Replayed |\n|---|---|---|")
    stock = TorchResNet50().to("cuda", memory_format=torch.channels_last).train()
    models = {"stock": stock, "converted": dnnbackend.torch.convert(copy.deepcopy(stock))}
    for name, model in models.items():
        print("| Forward and backward, batch 32: {} | {} | {} |".format(name, *training(model)))


if __name__ == "__main__":
    main()
