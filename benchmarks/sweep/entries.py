"""The sweep's problems: each layer in every direction, format and batch size."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from benchmarks.side_by_side.arena import Layer
from benchmarks.side_by_side.rows import BATCHES

LAYOUTS = {"float16": "channels_last", "bfloat16": "channels_first", "float32": "channels_first"}
_CPU_BATCH = 4  # in place of any larger one

Record = dict[str, Any]  # an entry's outcome, and a line of the JSON file


@attrs.frozen
class Entry:
    network: str
    layer: Layer
    direction: str
    dtype: str
    layout: str
    batch: int

    @property
    def format(self) -> str:
        return f"{self.dtype} {self.layout.replace('_', '-')}"

    @property
    def label(self) -> str:
        setting = f"{self.direction}, {self.format}, batch {self.batch}"
        return f"{self.layer.family}, {setting}: {self.network} {self.layer}"

    def record(self, **outcome: Any) -> Record:
        return {
            "label": self.label,
            "network": self.network,
            "family": self.layer.family,
            "direction": self.direction,
            "format": self.format,
            "batch": self.batch,
            "layer": attrs.asdict(self.layer),
            "target": self.layer.target(self.direction),
            "clock": "GPU" if self.layer.is_captured else "wall",
            **dict.fromkeys(["ours", "peer", "ratio", "error", "failure"]),
            "algorithms": [],
            **outcome,
        }


def entries(networks: Mapping[str, list[Layer]], batches: Sequence[int] = BATCHES) -> list[Entry]:
    return [
        Entry(network, layer, direction, dtype, layout, batch)
        for network, layers in networks.items()
        for layer in layers
        for direction in layer.directions
        for dtype in layer.dtypes
        for layout in layer.layouts or [LAYOUTS[dtype]]
        for batch in batches
    ]


def for_the_cpu(listed: Sequence[Entry]) -> list[Entry]:
    """The same layers in float32, at small batches, and in both layouts if they take images."""
    both = "channels_first", "channels_last"
    changed = (
        attrs.evolve(entry, dtype="float32", layout=layout, batch=min(entry.batch, _CPU_BATCH))
        for entry in listed
        if entry.layer.dtypes != ("float16",)  # int8, whose peer is our own float16
        for layout in entry.layer.layouts or (both if entry.layer.has_images else ["row_major"])
    )
    return list(dict.fromkeys(changed))
