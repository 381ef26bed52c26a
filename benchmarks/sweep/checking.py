"""Checks answers on the device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import dnnbackend as dnn
from benchmarks.side_by_side.arena import Contest
from benchmarks.side_by_side.measure import TOLERANCES, listed

CHAOTIC_MARGIN = 2  # times the peer's own error


def _in_torch(result: Any) -> torch.Tensor:
    """A list of tensors, such as a model's gradients, counts as one vector."""
    if isinstance(result, list):
        return torch.cat([each.flatten() for each in result])
    return torch.from_dlpack(result) if isinstance(result, dnn.Tensor) else result.detach()


def _expected(contest: Contest) -> list[torch.Tensor]:
    return [_in_torch(each) for each in listed((contest.oracle or contest.peers[0])())]


def relative_errors(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> list[float]:
    """For each result, the norm of the difference over that of the answer."""

    def error(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if a.shape != b.shape:
            raise ValueError(f"the answer's shape is {tuple(a.shape)}, not {tuple(b.shape)}")
        b = b.float()
        return torch.linalg.vector_norm(b - a) / torch.linalg.vector_norm(b).clamp_min(1e-30)

    errors = torch.stack([error(a, b) for a, b in zip(got, want, strict=True)]).tolist()
    return [math.inf if math.isnan(each) else each for each in errors]


class Judge:
    """Compares answers with the peer's. PyTorch may be the wrong one, so a wide run settles it."""

    def __init__(self, contest: Contest, wide: Callable[[], Contest], is_chaotic: bool) -> None:
        self._want, self._wide, self._is_chaotic = _expected(contest), wide, is_chaotic
        self._truth: list[torch.Tensor] = []

    def verdict(self, results: Any) -> dict[str, Any]:
        """The fields `error`, and `failure` or `peer_error` if they apply. It spoils `results`."""
        got = [_in_torch(each) for each in listed(results)[: len(self._want)]]
        tolerance = max(TOLERANCES[str(each.dtype).removeprefix("torch.")] for each in got)
        errors, limits, fields = relative_errors(got, self._want), [tolerance] * len(got), {}
        if tolerance and max(errors) > tolerance:
            self._truth = self._truth or _expected(self._wide())
            errors, peers = (
                relative_errors(got, self._truth),
                relative_errors(self._want, self._truth),
            )
            fields["peer_error"] = max(peers)
            if self._is_chaotic and math.isfinite(max(peers)):
                limits = [max(tolerance, CHAOTIC_MARGIN * each) for each in peers]
        if any(error > limit for error, limit in zip(errors, limits, strict=True)):
            fields["failure"] = f"the answers differ by {max(errors):.1e}"
        for each in got:  # the next runner may get this memory, and must not find the answer there
            each.fill_(math.nan if each.is_floating_point() else -128)
        return {"error": max(errors), **fields}
