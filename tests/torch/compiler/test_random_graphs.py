"""Views, writes in place and PyTorch's own calls keep their meaning in any order."""

import copy
import random

import pytest

from tests.torch.compiler.helpers import compiled, nn, torch

# Each takes two 4 x 4 tensors and gives a third. What is written is read from a copy, as PyTorch
# refuses operands that partly overlap.
STEPS = (
    lambda a, b: a + b,
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a.softmax(0),
    lambda a, b: a.T,
    lambda a, b: a.contiguous(),
    lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1),
    lambda a, b: torch.cat([a, b])[2:6],
    lambda a, b: a.relu_(),
    lambda a, b: a.add_(b / 2),
    lambda a, b: (a[1:3].copy_(b[:2] * 2), a)[1],
    lambda a, b: (a[:, 0].zero_(), b)[1],
    lambda a, b: torch.ones_like(a),
    lambda a, b: a.cos(),
    lambda a, b: a.sin_(),
    lambda a, b: a.masked_fill_(torch.eye(4, device=a.device) > 0, 0.5),
)


class Drawn(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed).randrange
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.register_buffer("state", torch.randn(4, 4))
        self.steps = [(STEPS[draw(len(STEPS))], draw(n), draw(n)) for n in range(4, 20)]
        self.outputs = [draw(20) for _ in range(4)]

    def forward(self, x, y):
        values = [x, y, self.weight * 2, self.state]
        for step, a, b in self.steps:
            values.append(step(values[a], values[b]))
        return [values[at] for at in self.outputs]


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 60))]
)
def test_a_random_graph_gives_pytorchs_answer(place, seed):
    own = copy.deepcopy(stock := Drawn(seed).to(place))
    model = compiled(own, freeze=bool(seed % 2))
    for _ in range(3):
        inputs = copy.deepcopy(others := [torch.randn(4, 4, device=place) for _ in range(2)])
        got, want = (model(*inputs), inputs, own.state), (stock(*others), others, stock.state)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)  # the steps amplify rounding
