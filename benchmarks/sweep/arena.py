"""An arena whose operands PyTorch makes on the device, and shares with us through DLPack."""

import attrs
import numpy as np
import torch

from benchmarks.side_by_side.arena import Arena, Pair


@attrs.frozen
class SharedArena(Arena):
    """Each new one gives the same sequence of random values.

    A wide one gives those values in the next wider type and channels-first, for a second opinion.
    """

    is_wide: bool = False
    _generator: torch.Generator = attrs.field(init=False)

    @_generator.default
    def _seeded(self) -> torch.Generator:
        return torch.Generator(self.peer_device).manual_seed(0)

    def share(self, tensor: torch.Tensor) -> Pair:
        return Pair(self.support.device.as_tensor(tensor), tensor)

    def _rounded(self, values: torch.Tensor, dtype: str | None) -> torch.Tensor:
        values = values.to(getattr(torch, dtype or self.dtype))
        if self.is_wide:
            return values.double() if self.dtype == "float32" else values.float()
        return values

    def _uniform(self, shape: tuple[int, ...], scale: float, dtype: str | None) -> torch.Tensor:
        values = torch.empty(shape, device=self.peer_device)
        return self._rounded(values.uniform_(-scale, scale, generator=self._generator), dtype)

    def put(self, array: np.ndarray, dtype: str | None = None) -> Pair:
        return self.share(self._rounded(torch.tensor(array, device=self.peer_device), dtype))

    def random(self, *shape: int, scale: float = 1.0, dtype: str | None = None) -> Pair:
        return self.share(self._uniform(shape, scale, dtype))

    def integers(self, limit: int, *shape: int) -> Pair:
        place = {"device": self.peer_device, "generator": self._generator}
        return self.share(torch.randint(limit, shape, **place))

    def image(self, *shape: int, scale: float = 1.0, dtype: str | None = None) -> Pair:
        if self.layout == "channels_first":
            return self.random(*shape, scale=scale, dtype=dtype)
        batch, channels, *spatial = shape
        values = self._uniform((batch, *spatial, channels), scale, dtype).movedim(-1, 1)
        return self.share(values.contiguous() if self.is_wide else values)
