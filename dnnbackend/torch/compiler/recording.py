"""Runs a graph on fake tensors, and lists its ATen calls.

Each tensor is recorded as a view of a buffer, with PyTorch's own strides. So view operators leave
no call, and aliases and writes in place mean what they do in PyTorch.
"""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Interpreter, Node
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from dnnbackend.torch.compiler.screening import GRADIENT_SWITCHES

aten = torch.ops.aten

# PyTorch would take these apart, into copies and kernels of its own choice.
_KEPT_WHOLE = frozenset(
    {
        *(functional.linear, functional.scaled_dot_product_attention, functional.batch_norm),
        *(functional.layer_norm, functional.rms_norm, functional.group_norm),
        *(functional.instance_norm, torch.layer_norm, torch.rms_norm, torch.group_norm),
        *(torch.matmul, operator.matmul, "matmul"),
    }
)
_TAKING_SCALARS = aten.copy_, aten.fill_, aten.masked_fill_
# Their kernels keep their input's layout, though their fake twins may not.
_KEEPING_LAYOUT = frozenset({"upsample_bilinear2d", "upsample_nearest2d"})
_KEEPING_LAYOUT_ON_CPU = frozenset(
    {
        *("pixel_unshuffle", "channel_shuffle", "roll"),
        *("reflection_pad2d", "replication_pad2d", "max_unpool2d"),
    }
)
_MOVING_STORAGE = aten.set_, aten.resize_, aten.resize_as_


class UnrecordableError(Exception):
    """Its message says why the graph runs in PyTorch."""


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@attrs.frozen(eq=False)
class Buffer:
    """The memory of an input, or of a call's new result. Its geometry is that tensor's."""

    geometry: Geometry
    device: torch.device


class View(NamedTuple):
    buffer: Buffer
    geometry: Geometry
    offset: int  # in bytes, from the buffer's first element

    @property
    def is_whole(self) -> bool:
        return not self.offset and self.geometry == self.buffer.geometry

    def of(self, whole: Tensor) -> Tensor:
        """This view, given the buffer's tensor."""
        if self.is_whole:
            return whole
        shape, strides, dtype = self.geometry
        start = (whole.storage_offset() * whole.itemsize + self.offset) // dtype.itemsize
        if dtype == whole.dtype:
            return whole.as_strided(shape, strides, start)
        storage: Any = whole.untyped_storage()
        return whole.new_empty(0, dtype=dtype).set_(storage, start, shape, strides)


def mapped(function: Callable[[Any], Any], kind: type | UnionType, value: Any) -> Any:
    """Applies the function to everything of this kind in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: mapped(function, kind, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        entries = [mapped(function, kind, each) for each in value]
        return entries if isinstance(value, list) else tuple(entries)
    return value


def found(kind: type | UnionType, value: Any) -> list[Any]:
    listed: list[Any] = []
    mapped(listed.append, kind, value)
    return listed


@attrs.frozen(eq=False)
class Call:
    op: OpOverload
    arguments: tuple[Any, ...]  # with views for tensors
    keywords: Mapping[str, Any]
    results: tuple[View, ...]
    reads: tuple[Buffer, ...]
    creates: tuple[Buffer, ...]
    changes: tuple[Buffer, ...]

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.creates + self.changes

    @property
    def has_effects(self) -> bool:
        """Whether it does more than write its buffers: it may draw numbers, assert or print."""
        if "attention" in self.op.__name__:
            return bool(self.argument("dropout_p"))
        return torch.Tag.nondeterministic_seeded in self.op.tags or not self.writes

    def argument(self, name: str) -> Any:
        """None if it was left out."""
        return _by_name(self.op, self.arguments, self.keywords).get(name)


@attrs.frozen
class Recording:
    calls: Sequence[Call]
    inputs: Mapping[Buffer, int]  # with their positions among the graph's arguments
    outputs: Any  # nested as the graph's are: an input itself is a buffer, and any other a view

    @property
    def changed_inputs(self) -> set[int]:
        changed = {buffer for call in self.calls for buffer in call.changes}
        return {at for buffer, at in self.inputs.items() if buffer in changed}


def record(graph: GraphModule, arguments: Sequence[Any]) -> Recording:
    """Nothing is computed, and the arguments are not changed."""
    recorder, fakes, inputs = _Recorder(), list(arguments), {}
    with torch.inference_mode(False), torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        for at, each in enumerate(arguments):
            if isinstance(each, Tensor):
                _check_plain(each)
                fakes[at] = Geometry.of(each).empty(each.device)
                inputs[recorder.add_input(fakes[at])] = at
        try:
            with recorder, contextlib.ExitStack() as autocasts:
                outputs = _Interpreter(graph, autocasts).run(*fakes)
        except UnrecordableError:
            raise
        except Exception as error:  # PyTorch then gives its own answer, or its own error
            summary = str(error).partition("\n")[0]
            cause = f"{type(error).__name__}: {summary}"
            raise UnrecordableError(f"it does not run without data ({cause})") from error
    if any(Geometry.of(fakes[at]) != buffer.geometry for buffer, at in inputs.items()):
        raise UnrecordableError("it changes the shape of an input")
    returned = {id(fakes[at]): buffer for buffer, at in inputs.items()}
    outputs = mapped(lambda each: returned.get(id(each)) or recorder.view(each), Tensor, outputs)
    return Recording(recorder.calls, inputs, outputs)


def _check_plain(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        raise UnrecordableError("it has a sparse, quantized or lazily conjugated tensor")


def _by_name(op: OpOverload, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    names = (each.name for each in op._schema.arguments)
    return {**dict(zip(names, arguments, strict=False)), **keywords}


def _changed(op: OpOverload, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[View]:
    if not (op._schema.is_mutable or "norm" in op.__name__):
        return []
    given = _by_name(op, arguments, keywords)
    names = [
        each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    if given.get("training", given.get("use_input_stats", True)):
        names += "running_mean", "running_var"  # which the norms' schemas do not admit
    return found(View, [given.get(name) for name in names])


def _filling(op: OpOverload, arguments: Sequence[Any]) -> Any:
    """The number that a factory, such as `zeros_like`, fills its new tensor with."""
    kind = op.overloadpacket.__name__.removeprefix("new_").removesuffix("_like")
    if op.namespace != "aten" or op._schema.is_mutable:
        return None
    return {"zeros": 0, "ones": 1, "full": arguments[-1] if arguments else None}.get(kind)


def _in_kernels_layout(op: OpOverload, arguments: Sequence[Any], result: Any) -> Any:
    name = op.overloadpacket.__name__ if op.namespace == "aten" else None
    if not (name in _KEEPING_LAYOUT or name in _KEEPING_LAYOUT_ON_CPU) or result.dim() != 4:
        return result
    is_kept = name in _KEEPING_LAYOUT or result.is_cpu
    layout = suggest_memory_format(arguments[0]) if is_kept else torch.contiguous_format
    return result.contiguous(memory_format=layout)


class _Interpreter(Interpreter):
    def __init__(self, graph: GraphModule, autocasts: contextlib.ExitStack) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False
        self._autocasts = autocasts

    def run_node(self, node: Node) -> Any:
        if node.target in GRADIENT_SWITCHES:
            return None
        arguments, keywords = self.fetch_args_kwargs_from_env(node)
        if node.target == "item" and not isinstance(arguments[0], Tensor):
            return arguments[0]  # a float that Dynamo passes in a tensor
        if node.target is torch.amp.autocast_mode._enter_autocast:
            region = self._autocasts.enter_context(contextlib.ExitStack())  # an error ends it too
            region.enter_context(torch.autocast(*arguments))
            return region
        if node.target is torch.amp.autocast_mode._exit_autocast:
            return arguments[0].close()
        is_whole = node.target in _KEPT_WHOLE
        with torch._C._AutoDispatchBelowAutograd() if is_whole else contextlib.nullcontext():
            return getattr(self, node.op)(node.target, arguments, keywords)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self._inputs: set[Buffer] = set()
        self._buffers: dict[torch.UntypedStorage, tuple[Buffer, int]] = {}  # with where they start

    def add_input(self, tensor: Tensor) -> Buffer:
        self._inputs.add(buffer := self._add(tensor))
        return buffer

    def _add(self, tensor: Tensor) -> Buffer:
        buffer = Buffer(Geometry.of(tensor), tensor.device)
        self._buffers[tensor.untyped_storage()] = buffer, _start(tensor)
        return buffer

    def view(self, tensor: Tensor) -> View:
        _check_plain(tensor)
        if (known := self._buffers.get(tensor.untyped_storage())) is None:
            raise UnrecordableError("it reads a tensor that is not among its inputs")
        return View(known[0], Geometry.of(tensor), _start(tensor) - known[1])

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if op.namespace == "prim":  # a question about a fake tensor
            return op(*arguments, **keywords)
        if op is aten.lift_fresh.default and not isinstance(arguments[0], FakeTensor):
            return self._literal(arguments[0])
        if torch.Tag.pointwise in op.tags or op.overloadpacket in _TAKING_SCALARS:
            arguments = self._on_one_device(op, arguments)
        views, named_views = mapped(self.view, Tensor, (arguments, keywords))
        self._check_replayable(op, views)
        result = _in_kernels_layout(op, arguments, op(*arguments, **keywords))
        tensors = found(Tensor, result)
        new = [each for each in tensors if each.untyped_storage() not in self._buffers]
        changes = [] if torch.Tag.inplace_view in op.tags else _changed(op, views, named_views)
        if tensors and not (new or changes):
            return result  # only views
        if len({each.untyped_storage() for each in new}) < len(new):
            raise UnrecordableError(f"the results of {op} share memory")
        if not tensors and result is not None:
            if op.namespace != "aten" or torch.Tag.data_dependent_output in op.tags:
                raise UnrecordableError(f"{op} gives something other than tensors")
            return result  # a question about shapes or types
        if (value := _filling(op, arguments)) is not None:
            # Such a call takes only the shape or the type of any tensor that it is given.
            op, views = aten.full.default, (list(result.shape), value)
            named_views = {"dtype": result.dtype, "device": result.device}
        creates, reads = tuple(map(self._add, new)), found(View, (views, named_views))
        results = tuple(map(self.view, tensors))
        if any(_extent(each.geometry) > _extent(each.buffer.geometry) for each in results):
            raise UnrecordableError(f"{op} resizes a tensor")
        self.calls.append(
            Call(op, views, named_views, results, _buffers(reads), creates, _buffers(changes))
        )
        return result

    def _on_one_device(self, op: OpOverload, arguments: Sequence[Any]) -> Sequence[Any]:
        """A GPU call may take a scalar on the CPU. Most are constants, so a copy is made once."""
        devices = {each.device for each in found(Tensor, arguments) if not each.is_cpu}

        def moved(tensor: Tensor) -> Any:
            if not (devices and tensor.is_cpu and tensor.dim() == 0):
                return tensor
            copy, keywords = aten._to_copy.default, {"device": next(iter(devices))}
            return self.__torch_dispatch__(copy, (), (tensor,), keywords)

        written = arguments[: op._schema.is_mutable]
        return (*written, *mapped(moved, Tensor, arguments[len(written) :]))

    def _literal(self, tensor: Tensor) -> Tensor:
        """What `torch.tensor` makes is recorded as a copy of the real tensor."""
        result: Tensor = aten.lift_fresh.default(tensor)
        creates, results = (self._add(result),), (self.view(result),)
        self.calls.append(
            Call(aten.lift_fresh_copy.default, (tensor,), {}, results, (), creates, ())
        )
        return result

    def _check_replayable(self, op: OpOverload, arguments: Any) -> None:
        if op.overloadpacket in _MOVING_STORAGE:
            raise UnrecordableError(f"{op} gives a tensor other memory")
        is_strided = op.overloadpacket in (aten.as_strided, aten.as_strided_)
        if is_strided and arguments[0].buffer in self._inputs:
            raise UnrecordableError(f"{op} may reach any of an input's storage")


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _extent(geometry: Geometry) -> int:
    shape, strides, dtype = geometry
    last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return (last + 1) * dtype.itemsize if all(shape) else 0


def _buffers(views: Sequence[View]) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(view.buffer for view in views))
