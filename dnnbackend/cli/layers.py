"""Layers of real networks, verified and timed for `dnnbackend check`."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

from dnnbackend.cli.measure import measure
from dnnbackend.cli.measure.outcome import Status
from dnnbackend.cli.terminal import duration
from dnnbackend.config import Config
from dnnbackend.conformance.child import Child, ChildLostError
from dnnbackend.driver import parse_command
from dnnbackend.errors import DnnError
from dnnbackend.support import DnnSupport

_NHWC = "-I NHWC -f NHWC -O NHWC"
_3X3 = "-c 128 -H 28 -W 28 -k 128 -p 1 -q 1"
# MIOpenDriver commands. The batch size replaces BATCH, or else is added as -n.
LAYERS = {
    "ResNet 3x3": f"conv {_3X3} -F 1",
    "ResNet 3x3, float16 channels-last": f"convfp16 {_3X3} {_NHWC} -F 1",
    "ResNet 3x3, its data gradient": f"convfp16 {_3X3} {_NHWC} -F 2",
    "ResNet 3x3, its filter gradient": f"convfp16 {_3X3} {_NHWC} -F 4",
    "ResNet 3x3, bfloat16 data gradient": f"convbfp16 {_3X3} -F 2",
    "ResNet 3x3, bfloat16 filter gradient": f"convbfp16 {_3X3} -F 4",
    "ResNet 1x1": f"convfp16 -c 256 -H 14 -W 14 -k 1024 -y 1 -x 1 {_NHWC} -F 1",
    "ResNet stem": f"convfp16 -c 3 -H 224 -W 224 -k 64 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2 {_NHWC} -F 1",
    "ResNet 3x3, bias and ReLU": f"CBAInfer {_3X3} -F 4",
    "ResNet batch norm, training": "bnormfp16 -c 256 -H 14 -W 14 -m 1 -F 1 -s 1 -r 1",
    "ResNet batch norm, backward": "bnormfp16 -c 256 -H 14 -W 14 -m 1 -F 0 -b 1 -s 1",
    "MobileNet depthwise 3x3": "convfp16 -c 144 -H 28 -W 28 -k 144 -g 144 -p 1 -q 1 -F 1",
    "ConvNeXt depthwise 7x7": (
        f"convbfp16 -c 384 -H 14 -W 14 -k 384 -g 384 -y 7 -x 7 -p 3 -q 3 {_NHWC} -F 1"
    ),
    "ConvNeXt patches": "convbfp16 -c 3 -H 224 -W 224 -k 96 -y 4 -x 4 -u 4 -v 4 -F 1",
    "3-D U-Net 3x3x3": (
        "convfp16 --spatial_dim 3 -c 32 --in_d 16 -H 16 -W 16 -k 32 --fil_d 3 "
        "--pad_d 1 -p 1 -q 1 -F 1"
    ),
    "Speech LSTM": "rnn -m lstm -k 40 -W 256 -H 256 -l 2 -b 1 -c 1 -F 1",
    "Classifier softmax": "softmax -c 1000 -H 1 -W 1 -m 0 -F 1",
    "ViT layer norm": "layernormfp16 -X BATCHx197x768 -o 2 -m 1",
    "U-Net group norm": "groupnormfp16 -c 320 -D 0 -H 32 -W 32 -g 32 -m 1",
    "ResNet global mean": "reducefp16 -D BATCH,2048,7,7 -R 2,3 -O 5",
}

_RANKS = 3  # the chosen algorithm and the next two, whose times show whether the ranking is right
_RANKED_FAMILIES = "convolution", "softmax", "layer_norm", "group_norm", "reduce"
_BATCH, _ITERATIONS = 32, 5  # on a GPU; on a CPU or the simulator both are 1
_TIMEOUT_SECONDS = 60  # for one layer

Row = dict[str, Any]


def command_of(name: str, batch: int) -> str:
    text = LAYERS[name]
    return text.replace("BATCH", str(batch)) if "BATCH" in text else f"{text} -n {batch}"


def _measure(
    support: DnnSupport, request: tuple[str, int], announce: Callable[[Any], None]
) -> Row | None:
    """Measures a layer with the algorithm of the requested rank, or returns None if it has none."""
    name, rank = request
    is_cpu = support.device.is_host or support.device.is_simulated
    text = command_of(name, 1 if is_cpu else _BATCH)
    command = parse_command(text)
    job, algorithm = command.jobs[0], None
    if rank:
        others = []
        if job.problem.FAMILY in _RANKED_FAMILIES:
            with contextlib.suppress(DnnError):
                chosen = support.plan(job.problem).algorithm
                runners = support.runners(job.problem)
                others = [each.name for each in runners if each.name != chosen]
        if len(others) < rank:
            return None
        algorithm = others[rank - 1]
    announce({"command": text, "algorithm": algorithm})
    controls = attrs.evolve(
        command.controls, iterations=1 if is_cpu else _ITERATIONS, algorithm=algorithm
    )
    measured = measure(support, job, controls).chosen
    row = {"command": text, **measured.to_json(job.problem)}
    if measured.is_good and not rank:
        row["explanation"] = support.plan(job.problem).explain()
    return row


def timed(config: Config, log: Path, deadline: float) -> Iterator[Row]:
    """Measures every layer's chosen algorithm, then the runners-up, until the deadline."""
    with Child(config, _measure, log) as child:
        for rank, name in itertools.product(range(_RANKS), LAYERS):
            if time.monotonic() > deadline:
                return
            try:
                row = child.ask((name, rank), _TIMEOUT_SECONDS)
            except ChildLostError as lost:
                known = lost.announced or {"algorithm": None}
                row = {
                    **known,
                    "status": "hung" if lost.timed_out else "crashed",
                    "detail": lost.cause,
                }
            if row:
                yield {"name": name, "rank": rank, **row}
                if has_failed(row):  # restart the child: after a fault, a GPU refuses all work
                    child.stop()


def has_failed(row: Row) -> bool:
    return row["status"] in (Status.WRONG, Status.ERROR, "crashed", "hung")


def line(row: Row) -> str:
    seconds = duration(row["kernel_seconds"]) if row.get("kernel_seconds") else ""
    note = f" (choice {row['rank'] + 1})" if row["rank"] else ""
    return f"{row['name']:<38}{seconds:>9}  {row['status']:<12}{row['algorithm'] or ''}{note}"
