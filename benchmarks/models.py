"""Times timm's models in a CUDA graph, stock and through `dnnbackend.torch.convert`.

python -m benchmarks.models [--backend NAME] [-k REGEX] [--out FOLDER] [--kernels]

It needs timm. It exits with 1 when an answer is wrong or a converted model is the slower.
"""

import copy
import importlib.util
import math
import sys
from collections.abc import Sequence

import attrs
import torch
from torch import nn

import dnnbackend.torch
from benchmarks import weights
from benchmarks.side_by_side.arena import Contender, Contest, Layer
from benchmarks.sweep import command, report
from benchmarks.sweep.arena import SharedArena
from benchmarks.sweep.entries import Entry, Record

NAMES = (
    "resnet50",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "convnext_tiny",
    "densenet121",
    "regnety_032",
)
DTYPES = {"inference": "float16", "forward and backward": "bfloat16"}  # the second by autocast
TARGET = 1.0
_CLASSES = 1000


@attrs.frozen
class Model(Layer):
    name: str

    family = "model"
    directions = tuple(DTYPES)
    is_chaotic = True

    def __str__(self) -> str:
        return self.name

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        import timm

        torch.manual_seed(0)
        stock = timm.create_model(self.name, num_classes=_CLASSES)
        weights.open_branches(stock)
        batch, side = arena.size(batch, 4), arena.size(224, 64)
        x, dy = arena.image(batch, 3, side, side).peer, arena.random(batch, _CLASSES).peer
        stock.to(x.device, memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
        if direction == "inference":
            weights.calibrate(stock.to(x.dtype), x)
        converted = dnnbackend.torch.convert(copy.deepcopy(stock))

        def inference(model: nn.Module) -> Contender:
            model.eval()
            return lambda: model(x)

        def training(model: nn.Module) -> Contender:
            parameters = list(model.train().parameters())
            settings = {"enabled": not arena.is_wide, "cache_enabled": False}

            @torch.enable_grad()
            def step() -> tuple[torch.Tensor, list[torch.Tensor]]:
                with torch.autocast(x.device.type, torch.bfloat16, **settings):
                    y = model(x)
                return y.detach(), list(torch.autograd.grad(y, parameters, dy))

            return step

        contender = inference if direction == "inference" else training
        return Contest(self.name, contender(converted), (contender(stock),))


def entries() -> list[Entry]:
    return [
        Entry("timm", Model(name), direction, dtype, "channels_last", 32)
        for name in NAMES
        for direction, dtype in DTYPES.items()
    ]


def report_on(records: Sequence[Record]) -> report.Report:
    timed, failed = report.worst_first(records), report.failures(records)
    results = [not each["failure"] and each["ratio"] >= TARGET for each in timed]
    rows = [
        [each["layer"]["name"], each["direction"], *report.times(each), report.verdict(is_met)]
        for each, is_met in zip(timed, results, strict=True)
    ]
    header = "Model", "Pass", "Stock", "Converted", "Ratio", "Result"
    table = report.section(f"Models: the target is none under {TARGET}x", header, rows)
    return report.Report(failed + table + report.profiles(timed, 12), all(results) and not failed)


def main(arguments: list[str] | None = None) -> int:
    parser = command.parser_for("models", __doc__, timeout=180)
    args = parser.parse_args(arguments)
    if not importlib.util.find_spec("timm"):
        parser.error("the models are timm's; run `pip install timm`")
    return command.run("models", parser, args, entries(), report_on, profile_under=math.inf)


if __name__ == "__main__":
    sys.exit(main())
