"""An operation as a value, and the registry of all operations."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Generic, Literal, TypeVar

import attrs

from dnnbackend.arguments import abridged, as_instance, suggest
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.features import BASE_FEATURES, DTYPE_FEATURES, Feature
from dnnbackend.runtime.dtypes import FLOATS, DType, as_dtype

Result = TypeVar("Result")

_BASE_MODULE = "dnnbackend.ops.problem"  # which imports this one
_CALL_ATTRIBUTES = ("stream", "scratch")  # `Call` holds these beside operands and launch values


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(names.split() if isinstance(names, str) else names)


def _as_dtypes(dtypes: Iterable[Any]) -> tuple[DType, ...]:
    names = dtypes.split() if isinstance(dtypes, str) else dtypes
    return tuple(as_dtype("an entry of dtypes", each) for each in names)


@attrs.frozen(eq=False, repr=False)
class Operation(Generic[Result]):
    """What the core knows of one public call, such as `convolve`. See `register_operation`.

    A list of names may also be one string, with spaces between them.

    Attributes:
        name: Unique. `support.problem` takes it, and tuning records store it.
        problem: Its subclass of `Problem`.
        describe: Takes each input's `TensorSpec` (None if absent) and then the settings. It
            validates them, and gives the problem.
        function: What users call. It takes the backend first, and returns what its
            `run_operation` gives. It is None for the steps that only lowerings use.
        inputs: The names of the tensors that it reads, in the order that `describe` takes them.
        outputs: The names of the tensors that it writes.
        result: The named tuple that holds several outputs.
        kinds: The values of `problem.kind` that mean this operation.
        dtypes: The types that its first operand may have. The conformance suite tests each.
        reusable: The inputs that the first output may be written over.
        features: Its problems' features that are not in `Feature`.
        variadic: For built-in operations only: the name of a list of inputs of any length.
        reserve: For built-in operations only: whether it writes or reads a reserve.
    """

    name: str
    problem: type[Any]
    describe: Callable[..., Any]
    function: Callable[..., Result] | None
    inputs: tuple[str, ...] = attrs.field(converter=as_names, default=(), kw_only=True)
    outputs: tuple[str, ...] = attrs.field(converter=as_names, kw_only=True)
    result: Callable[..., Result] | None = attrs.field(default=None, kw_only=True)
    kinds: tuple[str, ...] = attrs.field(converter=as_names, default=("forward",), kw_only=True)
    dtypes: tuple[DType, ...] = attrs.field(converter=_as_dtypes, default=FLOATS, kw_only=True)
    reusable: tuple[str, ...] = attrs.field(converter=as_names, default=(), kw_only=True)
    features: tuple[str, ...] = attrs.field(converter=as_names, default=(), kw_only=True)
    variadic: str | None = attrs.field(default=None, kw_only=True)
    reserve: Literal["writes", "reads"] | None = attrs.field(default=None, kw_only=True)

    @property
    def method(self) -> str:
        """`name`, as `problem.signature.method` spells it."""
        return self.name

    @property
    def result_names(self) -> tuple[str, ...]:
        """What a call returns: the outputs, and then any reserve."""
        return (*self.outputs, "reserve") if self.reserve == "writes" else self.outputs

    def input_name(self, index: int) -> str:
        return f"{self.variadic}[{index}]" if self.variadic else self.inputs[index]

    def __repr__(self) -> str:
        return f"<Operation {self.name}>"


_by_name: dict[str, Operation[Any]] = {}
_by_problem: dict[tuple[type, str], Operation[Any]] = {}
_AS_MEMBERS: dict[str, str] = {each: each for each in Feature}
_features = {*BASE_FEATURES, *DTYPE_FEATURES.values()}


def register_operation(operation: Operation[Result]) -> Operation[Result]:
    """Makes an operation known to every backend in this process, and returns it.

    A module that is reloaded may register its operations again.

    Raises:
        InvalidArgumentError: The name is taken, or the operation does not fit its problem class.
    """
    as_instance("operation", operation, Operation)
    if reason := _class_fault(operation) or _naming_fault(operation) or _conflict(operation):
        raise InvalidArgumentError(f"cannot register the operation {operation.name!r}: {reason}")
    _by_name[operation.name] = operation
    _by_problem.update({(operation.problem, kind): operation for kind in operation.kinds})
    _features.update(operation.features)
    return operation


def _class_fault(operation: Operation[Any]) -> str | None:
    problem = operation.problem
    if not (isinstance(problem, type) and hasattr(problem, "SCALES")):
        return f"problem must be a subclass of Problem, not {abridged(problem)}"
    own = vars(problem)
    # A class with slots would lose its `stated_values` when it is copied or pickled.
    if "__attrs_attrs__" not in own or "__slots__" in own or problem.__hash__ is None:
        return f"{problem.__name__} must be decorated with attrs.frozen(kw_only=True, slots=False)"
    members = {
        name for base in problem.__mro__ if base.__module__ == _BASE_MODULE for name in vars(base)
    }
    if hidden := members & attrs.fields_dict(problem).keys():
        return f"the field {min(hidden)} would hide a member of Problem; rename it"
    missing = sorted(problem.__abstractmethods__) if inspect.isabstract(problem) else []
    if not hasattr(problem, "FAMILY"):
        missing.append("FAMILY")
    if missing:
        return f"{problem.__name__} must define {' and '.join(missing)}"
    for name in (*operation.inputs, *operation.outputs):
        if problem.FIELDS.get(name, name) not in attrs.fields_dict(problem):
            return f"{problem.__name__} has no field for the operand {name}"
    return None


def _naming_fault(operation: Operation[Any]) -> str | None:
    if not (isinstance(operation.name, str) and operation.name.isidentifier()):
        return "its name must be a Python identifier"
    if not operation.outputs:
        return "it has no outputs"
    if len(operation.outputs) > 1 and operation.result is None:
        return "it has several outputs, so result must be a named tuple of them"
    if strangers := set(operation.reusable) - set(operation.inputs):
        return f"reusable names {min(strangers)}, which is not an input"
    values = *operation.problem.SCALES, *operation.problem.VALUES
    names = [*operation.inputs, *operation.outputs, *values, *_CALL_ATTRIBUTES]
    for name in names:
        if names.count(name) > 1:
            return f"call.{name} would have two meanings; rename that operand or launch value"
    return None


def _definition(operation: Operation[Any]) -> tuple[Any, ...]:
    """What stays the same when the operation's module is reloaded."""
    return operation.problem.__module__, operation.problem.__qualname__, operation.kinds


def _package(operation: Operation[Any]) -> str:
    return operation.problem.__module__.partition(".")[0]


def _conflict(operation: Operation[Any]) -> str | None:
    earlier = _by_name.get(operation.name)
    if earlier and _definition(earlier) != _definition(operation):
        return f"{earlier.problem.__module__} has already taken that name"
    family = operation.problem.FAMILY
    for each in _by_name.values():
        if family == each.problem.FAMILY and _package(each) != _package(operation):
            return f"the family {family!r} belongs to {_package(each)}"
    for kind in operation.kinds:
        other = _by_problem.get((operation.problem, kind))
        if other and other.name != operation.name:
            return f"{other.name} already has {operation.problem.__name__}'s kind {kind!r}"
    return None


def operations() -> Mapping[str, Operation[Any]]:
    """Every registered operation, by name."""
    return MappingProxyType(_by_name)


def operation_named(name: str) -> Operation[Any]:
    """One that users can call."""
    callable_names = [each.name for each in _by_name.values() if each.function]
    if name not in callable_names:
        raise InvalidArgumentError(
            f"operation cannot be {abridged(name)}; {suggest(name, callable_names)}"
        )
    return _by_name[name]


def operation_of(problem: type, kind: str) -> Operation[Any]:
    for base in problem.__mro__:
        if operation := _by_problem.get((base, kind)):
            return operation
    raise InvalidArgumentError(f"no operation is registered for {problem.__name__}'s kind {kind!r}")


def as_features(name: str, values: Iterable[str]) -> frozenset[str]:
    """Checks that each is in `Feature`, or is declared by an operation."""
    if isinstance(values, str):
        raise InvalidArgumentError(f"{name} must be a set of names, not the string {values!r}")
    features = frozenset(values)
    if unknown := undeclared(features):
        first = min(unknown, key=str)
        raise InvalidArgumentError(
            f"an entry of {name} cannot be {abridged(first)}; {suggest(first, known_features())}"
        )
    return frozenset(_AS_MEMBERS.get(each, each) for each in features)


def undeclared(features: frozenset[str]) -> frozenset[str]:
    return features - _features


def known_features() -> list[str]:
    return sorted(_features)
