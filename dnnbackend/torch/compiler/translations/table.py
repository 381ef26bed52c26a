"""The table of translations, and what several of them need."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dnnbackend import Tensor

Translation = Callable[..., None]
TRANSLATIONS: dict[str, Translation] = {}  # by the operator's name, whatever the overload


def translates(names: str, *bound: Any) -> Callable[[Translation], Translation]:
    def add(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names.split(), functools.partial(translation, *bound)))
        return translation

    return add


def wide(x: Tensor) -> str:
    return "float64" if x.dtype == "float64" else "float32"


def per_axis(values: Sequence[int], axes: int) -> tuple[int, ...]:
    return tuple(values) * axes if len(values) == 1 else tuple(values)


def batched(axes: int, *images: Tensor) -> list[Tensor]:
    return [each if each.ndim == axes + 2 else each[None] for each in images]
