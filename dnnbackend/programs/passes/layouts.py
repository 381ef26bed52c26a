"""Gives each convolution the layout that its backend prefers, and keeps that between them.

A sweep backwards finds the layout that each buffer's readers wish for. Then each step in turn takes
the order of axes that needs the fewest bytes copied.
"""

from collections.abc import Iterable, Iterator, Mapping

from dnnbackend.ops.composite import QuantizedProblem, SeparableProblem
from dnnbackend.ops.convolution import ConvolutionBase, convolve
from dnnbackend.ops.layer_norm import LayerNormProblem
from dnnbackend.ops.linear import LinearProblem
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.tensor import TRANSFORM
from dnnbackend.ops.transposed_convolution import TransposedConvolutionProblem
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing, has_reserve
from dnnbackend.programs.passes.homes import Home, Homes, Order, is_in_order, long_axes, view_in
from dnnbackend.programs.target import Target
from dnnbackend.programs.views import memory_order
from dnnbackend.runtime.spec import Layout

_Choice = dict[str, Home]  # by operand


def choose_layouts(listing: Listing, target: Target) -> Listing:
    preferred = [_preferred_order(step, target) for step in listing.steps]
    pairs = zip(listing.steps, preferred, strict=True)
    if not any(order and not _all_in_order(_images(step), order) for step, order in pairs):
        return listing
    chooser, saved_bytes = _Chooser(listing, target, preferred), 0
    homes = chooser.homes
    for at, step in enumerate(listing.steps):
        choice = chooser.choose(step, preferred[at])
        if preferred[at] and any(choice.values()):
            saved_bytes += _transposed_bytes(step)
        homes.add(step, choice)
        for name in (slot.source for slot in step.writes):
            if name not in listing.temporaries and at == listing.writers[name][-1]:
                homes.update(name, None)
    copied_bytes = sum(chooser.cost_of_copy(buffer) for buffer, _ in homes.conversions)
    if copied_bytes >= saved_bytes or not target.can_run(*(each for _, each in homes.conversions)):
        return listing
    return listing.with_steps(homes.writer.steps, homes.writer)


def _convolution_of(problem: Problem) -> Problem | None:
    if isinstance(problem, TransposedConvolutionProblem | QuantizedProblem):
        return problem.plain
    if isinstance(problem, SeparableProblem):
        return convolve(problem.x, problem.depthwise, problem.conv)
    return problem if isinstance(problem, ConvolutionBase) else None


def _order(layout: Layout, rank: int) -> Order:
    return (0, *range(2, rank), 1) if layout == Layout.CHANNELS_LAST else tuple(range(rank))


def _order_of(slot: Slot) -> Order:
    return tuple(memory_order(slot.spec))


def _is_pinned(step: Step) -> bool:
    return bool(step.algorithm) or has_reserve(step) or step.problem.is_empty


def _preferred_order(step: Step, target: Target) -> Order | None:
    problem = _convolution_of(step.problem)
    if _is_pinned(step) or not isinstance(problem, ConvolutionBase):
        return None
    layout = target.planner.preferred_layout(problem)
    return _order(layout, problem.x.rank) if layout else None


def _takes_any_layout(step: Step) -> bool:
    """Whether it may only need its images to agree."""
    return bool(step.problem.images) and not (_convolution_of(step.problem) or _is_pinned(step))


def _images(step: Step) -> dict[str, Slot]:
    """The operands that should share an order. Those with fewer axes are small."""
    images = step.problem.images
    rank = max((spec.rank for spec in images.values()), default=0)
    return {name: step.slots[name] for name, spec in images.items() if spec.rank == rank}


def _all_in_order(slots: Mapping[str, Slot], order: Order) -> bool:
    return all(is_in_order(slot, order) for slot in slots.values())


def _transposed_bytes(step: Step) -> int:
    """What a library would copy by itself, to run a convolution in the layout that it prefers."""
    return sum(
        slot.nbytes
        for slot in _images(step).values()
        if not all(is_in_order(slot, _order(layout, slot.ndim)) for layout in Layout)
    )


def _is_transposing_copy(step: Step) -> bool:
    return step.problem.op is TRANSFORM and not _all_in_order(
        step.slots, _order_of(step.slots["y"])
    )


def _is_written(step: Step, name: str) -> bool:
    return name in step.problem.output_names or name in step.problem.updated


class _Chooser:
    def __init__(self, listing: Listing, target: Target, preferred: list[Order | None]) -> None:
        self._listing, self._target, self.homes = listing, target, Homes(listing)
        # A temporary has no wish if any layout would suit its readers.
        self._wishes: dict[str, Home] = dict.fromkeys([*listing.arguments, *listing.results])
        for step, order in zip(listing.steps[::-1], preferred[::-1], strict=True):
            for slot, wished in self._wishes_of(step, order):
                if order or not self._wishes.get(slot.source):
                    self._wishes[slot.source] = self.homes.in_order(slot, wished)

    def _wishes_of(self, step: Step, order: Order | None) -> Iterator[tuple[Slot, Order]]:
        problem, images = step.problem, _images(step)
        inputs = [slot for name, slot in images.items() if name in problem.input_names]
        if order:
            yield from ((slot, order) for slot in inputs)
        elif not _takes_any_layout(step):
            if isinstance(problem, LinearProblem | LayerNormProblem):
                yield step.slots["x"], tuple(range(problem.x.rank))
            yield from ((slot, _order_of(slot)) for slot in step.reads)
        elif not _is_transposing_copy(step):
            y = images.get(problem.output_names[0])
            if y and y.source in self._wishes and (y := view_in(y, self._wishes[y.source])):
                yield from ((x, _order_of(y)) for x in inputs if long_axes(x) <= long_axes(y))

    def cost_of_copy(self, buffer: str) -> int:
        """In each call, to give it another home."""
        is_free = self._target.is_frozen and buffer in self._listing.fixed
        return 0 if is_free else self.homes.specs[buffer].nbytes

    def choose(self, step: Step, preferred: Order | None) -> _Choice:
        """The first choice that the backend can take. The last resort is the step as it was."""
        is_acceptable = self._target.may_replace if preferred else self._target.is_no_slower
        for choice in self._choices(step, preferred):
            written = {(s.source, choice[n]) for n, s in step.slots.items() if _is_written(step, n)}
            if len(written) > len(dict(written)):
                continue
            views = {n: view_in(step.slots[n], home) for n, home in choice.items() if home}
            new = step.with_slots({name: view for name, view in views.items() if view})
            if not views or new.problem == step.problem or is_acceptable(new, step):
                return choice
        return dict.fromkeys(step.slots)

    def _choices(self, step: Step, preferred: Order | None) -> Iterator[_Choice]:
        buffers = {slot.source for slot in step.slots.values()}
        is_involved = any(any(self.homes.current[n]) or self._wishes.get(n) for n in buffers)
        if _is_pinned(step) or not (preferred or is_involved or _is_transposing_copy(step)):
            return
        at_hand = {name: self._at_hand(step, name) for name in step.slots}
        if preferred:
            if (choice := self._in_order(step, preferred)) is not None:
                yield at_hand | choice
        elif step.problem.op is TRANSFORM and (homes := self._for_copy(step, at_hand["x"])):
            yield homes
        elif _takes_any_layout(step):
            choices = (self._in_order(step, order) for order in dict.fromkeys(self._orders(step)))
            for choice in sorted(filter(None, choices), key=lambda each: self._cost(step, each)):
                yield at_hand | choice
        elif not _convolution_of(step.problem):
            yield at_hand

    def _at_hand(self, step: Step, name: str) -> Home:
        """For an operand that has no order to follow: any home that it can be read from."""
        slot, reads_any_strides = step.slots[name], isinstance(step.problem, MatmulProblem)
        for home in () if _is_written(step, name) else self.homes.current[slot.source]:
            if (view := view_in(slot, home)) is not None:
                has_rows = not long_axes(view) or view.strides[max(long_axes(view))] == 1
                if has_rows or reads_any_strides or _takes_any_layout(step):
                    return home
        return None

    def _for_copy(self, step: Step, source: Home) -> _Choice | None:
        """A copy changes the order by itself, where it is known which one is wanted."""
        y = step.slots["y"]
        if not self.homes.is_whole(y) or y.source not in self._wishes:
            return None
        wish = self._wishes[y.source]
        return {"x": source, "y": wish if view_in(y, wish) else None}

    def _orders(self, step: Step) -> Iterator[Order]:
        """Of equal choices the first wins, and lets the step fuse with the latest producer."""
        images = _images(step)
        writers = self._listing.writers
        inputs = [slot for name, slot in images.items() if not _is_written(step, name)]
        for slot in sorted(inputs, key=lambda x: (x.size, writers[x.source][:1]), reverse=True):
            views = (view_in(slot, home) for home in self.homes.current[slot.source])
            yield from map(_order_of, filter(None, views))
        for slot in (slot for name, slot in images.items() if _is_written(step, name)):
            yield _order_of(view_in(slot, self._wishes.get(slot.source)) or slot)

    def _in_order(self, step: Step, order: Order) -> _Choice | None:
        """A home for each of its images."""
        choice = {}
        for name, slot in _images(step).items():
            for home in self._homes_for(slot, order, self._needs_contents(step, name)):
                if (view := view_in(slot, home)) and is_in_order(view, order):
                    choice[name] = home
                    break
            else:
                return None
        return choice

    def _homes_for(self, slot: Slot, order: Order, needs_contents: bool) -> Iterable[Home]:
        if needs_contents:
            yield from self.homes.current[slot.source]
        yield from (self._wishes.get(slot.source), None, self.homes.in_order(slot, order))

    def _needs_contents(self, step: Step, name: str) -> bool:
        is_read = name in step.problem.input_names or name in step.problem.updated
        return is_read or not self.homes.is_whole(step.slots[name])

    def _cost(self, step: Step, choice: _Choice) -> int:
        cost = 0
        for name, home in choice.items():
            slot = step.slots[name]
            current = self.homes.current[slot.source]
            if self._needs_contents(step, name) and current and home not in current:
                cost += self.cost_of_copy(slot.source)
            if _is_written(step, name) and home != self._wishes.get(slot.source, home):
                cost += self.cost_of_copy(slot.source)
        return cost
