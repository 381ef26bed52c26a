"""Times models, stock and through `dnnbackend.torch.convert`: in a CUDA graph, and eagerly.

python -m benchmarks.models [--backend NAME] [-k REGEX] [--out FOLDER] [--kernels]

It needs timm and transformers. `-k captured` or `-k eager` picks one table. It exits with 1 when an
answer is wrong or a target is missed.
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
from benchmarks.compiled.cases import STOCK, Case
from benchmarks.side_by_side.arena import Contender, Contest, Layer
from benchmarks.side_by_side.rows import BATCHES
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
EAGER_TARGETS = {"inference": 0.7, "forward and backward": 0.45}
_CLASSES = 1000
_LOSS_SCALE = 64


@attrs.frozen
class Model(Layer):
    name: str

    family = "captured"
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


@attrs.frozen
class EagerModel(Layer):
    """Timed by the wall clock, so the host's time counts. Training is under autocast."""

    name: str

    family = "eager"
    directions = tuple(EAGER_TARGETS)
    is_captured = False
    is_chaotic = True

    def __str__(self) -> str:
        return self.name

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        case = Case(self.name, arena.size(batch, 4), miniature=arena.miniature)
        with torch.device(arena.peer_device):  # random weights are slow to make on the CPU
            stock = case.model(arena.peer_device)
        x, is_training = case.input(stock), direction != "inference"
        if is_training or arena.is_wide:
            stock, x = stock.float(), x.float()
        for each in stock.modules():  # but not dropout, whose masks would differ between the two
            each.training = is_training and isinstance(each, nn.BatchNorm2d)

        def contender(model: nn.Module) -> Contender:
            parameters = list(model.parameters())

            def infer() -> torch.Tensor:
                y = model(x)
                return getattr(y, "logits", y)

            @torch.enable_grad()
            def train() -> tuple[torch.Tensor, list[torch.Tensor]]:
                with torch.autocast(x.device.type, torch.float16, enabled=not arena.is_wide):
                    y = infer()
                dy = y.detach() * _LOSS_SCALE / y.numel()  # that of the mean square
                gradients = torch.autograd.grad(y, parameters, dy, allow_unused=True)
                return y.detach(), [each for each in gradients if each is not None]

            return train if is_training else infer

        converted = dnnbackend.torch.convert(copy.deepcopy(stock))
        return Contest(self.name, contender(converted), (contender(stock),))


def entries() -> list[Entry]:
    captured = [
        Entry("timm", Model(name), direction, dtype, "channels_last", 32)
        for name in NAMES
        for direction, dtype in DTYPES.items()
    ]
    eager = [
        Entry("stock", EagerModel(name), direction, "float16", "channels_last", batch)
        for name in STOCK
        for direction in EAGER_TARGETS
        for batch in BATCHES
    ]
    return captured + eager


def _target(record: Record) -> float:
    return EAGER_TARGETS[record["direction"]] if record["family"] == EagerModel.family else TARGET


def _is_met(record: Record) -> bool:
    return not record["failure"] and record["ratio"] >= _target(record)


def report_on(records: Sequence[Record]) -> report.Report:
    timed, failed = report.worst_first(records), report.failures(records)
    header = "Model", "Pass", "Batch", "Stock", "Converted", "Ratio", "Target", "Result"
    tables = []
    for family, title in (Model.family, "In a graph"), (EagerModel.family, "Eager"):
        rows = [
            [
                *(each["layer"]["name"], each["direction"], str(each["batch"])),
                *(*report.times(each), f"{_target(each)}x", report.verdict(_is_met(each))),
            ]
            for each in timed
            if each["family"] == family
        ]
        tables.append(report.section(title, header, rows))
    text = "".join([failed, *tables, report.profiles(timed, 12)])
    return report.Report(text, all(map(_is_met, timed)) and not failed)


def main(arguments: list[str] | None = None) -> int:
    parser = command.parser_for("models", __doc__, timeout=180)
    args = parser.parse_args(arguments)
    if not importlib.util.find_spec("timm"):
        parser.error("the models are timm's; run `pip install timm`")
    return command.run("models", parser, args, entries(), report_on, profile_under=math.inf)


if __name__ == "__main__":
    sys.exit(main())
