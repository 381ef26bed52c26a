"""Small products, whose time is the latency of memory."""

import attrs

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores.layer import Layer, activation_fields, is_in_pieces
from dnnbackend.gpu.kernels.axes import radix_fields
from dnnbackend.gpu.kernels.source import WARP, Kernel
from dnnbackend.planning.runner import Launch


@attrs.frozen
class Tile:
    """What a block computes, and how. direct.cu explains the terms."""

    rows: int
    columns: int
    warps: int
    at_once: int

    @property
    def name(self) -> str:
        return f"direct_{self.rows}x{self.columns}_{self.warps}x{self.at_once}"


def prepare(device: CudaDevice, layer: Layer, tile: Tile) -> Launch:
    assert layer.x is not None
    macros = {
        **layer.macros,
        "TILE_ROWS": tile.rows,
        "TILE_COLUMNS": tile.columns,
        "WARPS": tile.warps,
        "AT_ONCE": tile.at_once,
        "IN_PIECES": is_in_pieces(layer.x) and is_in_pieces(layer.w),
    }
    row_tiles = -(-layer.rows // tile.rows)
    fields: list[float] = [layer.rows, layer.columns, layer.depth, *radix_fields(row_tiles)]
    for matrix in layer.x, layer.w, layer.y, layer.side_input or layer.y:
        fields += matrix.strides
    fields += layer.bias.strides[0] if layer.bias else 0, *activation_fields(layer.activation)
    blocks, threads = row_tiles * -(-layer.columns // tile.columns), WARP * tile.warps
    files = "instructions direct"
    return layer.launch(
        Kernel(device, files, "direct", macros, fields, "5Q", blocks, threads, __package__)
    )
