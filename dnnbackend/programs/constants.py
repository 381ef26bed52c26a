"""Freezing: computes the steps that no argument affects once, and keeps what the others read."""

import itertools
import weakref
from collections.abc import Hashable, Mapping

import attrs

from dnnbackend.arguments import as_instance, suggest
from dnnbackend.config import Config
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.planner import Planner
from dnnbackend.planning.runner import Packing
from dnnbackend.planning.steps import Slot
from dnnbackend.programs.listing import Listing, work_of
from dnnbackend.programs.passes.bundles import bundle_steps
from dnnbackend.programs.passes.chains import fuse_chains
from dnnbackend.programs.passes.dead_steps import drop_dead_steps
from dnnbackend.programs.routine import Routine, plans_for
from dnnbackend.programs.target import Target
from dnnbackend.runtime.dtypes import uint8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


class Frozen:
    """Frozen tensors, by how they were derived. It keeps none alive, so programs can share it."""

    def __init__(self) -> None:
        self.tensors = weakref.WeakValueDictionary[int, Tensor]()
        self._numbers: dict[Hashable, int] = {}
        self._unused = itertools.count()

    def derivations(self, listing: Listing, config: Config) -> Mapping[str, int]:
        """For each fixed buffer, a number that is the same only where the contents would be."""
        numbers = {name: self.number(spec) for name, spec in listing.temporaries.items()}
        for name, tensor in listing.constants.items():
            # The reference tells apart two blocks that had the same address at different times.
            block = weakref.ref(tensor.memory), tensor.memory.version
            numbers[name] = self.number(block, tensor.pointer, tensor.spec)
        for step in filter(listing.is_fixed, listing.steps):
            slots = (step.slots[name] for name in step.problem.operands)
            views = [(numbers[slot.source], slot.offset, slot.spec) for slot in slots]
            call = self.number(work_of(step), config, *views)
            for at, slot in enumerate(step.writes):
                numbers[slot.source] = self.number(call, at)
        return numbers

    def number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, next(self._unused))


def freeze(listing: Listing, planner: Planner, frozen: Frozen) -> Listing:
    """The varying steps alone, with constants of their own. Those go to `frozen` too."""
    device, stream, allocator = planner.device, planner.device.default_stream, planner.allocator
    varying = listing.with_steps(step for step in listing.steps if not listing.is_fixed(step))
    specs = {
        **{name: tensor.spec for name, tensor in varying.constants.items()},
        **{name: spec for name, spec in varying.temporaries.items() if name in listing.fixed},
    }
    numbers = frozen.derivations(listing, planner.config)
    made, constants, missing = dict[int, Tensor](), dict[str, Tensor](), dict[str, Tensor]()
    for name, spec in specs.items():
        number = numbers[name]
        if (tensor := made.get(number) or frozen.tensors.get(number)) is None:
            tensor = made[number] = missing[name] = device.empty(spec, allocator=allocator)
        constants[name] = tensor

    # These steps run once, so timing them would not pay. Bundles compile as few kernels.
    once = Target(planner, is_frozen=False, may_tune=False)
    computing = bundle_steps(fuse_chains(_computing(listing, missing), once), once)
    routine = Routine.of(computing, planner, may_tune=False)
    if missing:
        device.synchronize()  # the owner of borrowed memory may still be writing it
        for name in missing.keys() & listing.constants.keys():
            device._copy_memory(listing.constants[name], missing[name], stream)
        scratch = device.empty(routine.scratch, allocator=allocator)
        routine.enqueue({**missing, **listing.constants}, scratch, stream)
        stream.synchronize()
        for tensor in missing.values():
            tensor.memory.writer = None  # no stream has to wait for it
    frozen.tensors.update(made)  # only now, since another thread may be looking them up
    temporaries = {name: spec for name, spec in varying.temporaries.items() if name not in specs}
    varying = attrs.evolve(varying, constants=constants, temporaries=temporaries)
    return _packed(varying, numbers, planner, frozen)


def _packing_of(plan: Plan, planner: Planner) -> Packing | None:
    if plan.compiled.packing is None or (packing := plan.compiled.packing()) is None:
        return None
    name, inputs = f"the packing of {plan.algorithm}", plan.problem.input_names
    if (operand := as_instance(name, packing, Packing).operand) not in inputs:
        raise InvalidArgumentError(f"{name} cannot be of {operand!r}; {suggest(operand, inputs)}")
    limit = planner.ruling(plan.problem).config.scratch_limit
    return packing if limit is None or packing.scratch_bytes <= limit else None


def _packed(
    listing: Listing, numbers: Mapping[str, int], planner: Planner, frozen: Frozen
) -> Listing:
    """Gives each runner that asks for it a constant in its own form, in place of the plain one."""
    device, stream = planner.device, planner.device.default_stream
    steps, constants, made = list(listing.steps), dict(listing.constants), dict[int, Tensor]()
    for at, (step, plan) in enumerate(zip(listing.steps, plans_for(planner, steps), strict=True)):
        has_constant = any(slot.source in constants for slot in step.reads)
        packing = _packing_of(plan, planner) if has_constant else None
        if packing is None or (slot := step.slots[packing.operand]).source not in constants:
            continue
        number = frozen.number(numbers[slot.source], slot.offset, slot.spec, packing.form)
        if (packed := made.get(number) or frozen.tensors.get(number)) is None:
            spec, plain = TensorSpec((packing.nbytes,), uint8), constants[slot.source]
            packed = made[number] = device.empty(spec, allocator=planner.allocator)
            source = Tensor(plain.memory, slot.spec, plain.pointer + slot.offset)
            device.bound(packing.pack)(source, packed, stream, planner.allocator)
            stream.synchronize()
            packed.memory.writer = None
        constants[name := f"packed {number}"] = packed
        slots = {**step.slots, packing.operand: Slot(name, 0, packed.spec, listing.alignment)}
        steps[at] = attrs.evolve(step, slots=slots, packing=packing)
    frozen.tensors.update(made)
    return attrs.evolve(listing, constants=constants).with_steps(steps)


def _computing(listing: Listing, wanted: Mapping[str, Tensor]) -> Listing:
    """The listing whose arguments are the constants, and whose results are these temporaries."""
    arguments = {name: tensor.spec for name, tensor in listing.constants.items()}
    results = {name: spec for name, spec in listing.temporaries.items() if name in wanted}
    temporaries = {name: spec for name, spec in listing.temporaries.items() if name not in wanted}
    steps = tuple(filter(listing.is_fixed, listing.steps))
    return drop_dead_steps(Listing(steps, arguments, results, {}, temporaries, listing.alignment))
