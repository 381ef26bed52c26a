"""The half of `DnnSupport` that backends fill in, and that frameworks plan with."""

import copy
import difflib
import warnings
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn, Self

import attrs

from dnnbackend.arguments import abridged, as_flag, as_instance, suggest
from dnnbackend.config import Config
from dnnbackend.errors import BackendUnavailableError, ConfigError, InvalidArgumentError
from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.bias import BiasGradientProblem
from dnnbackend.ops.composite import CompositeProblem
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.tensor import ElementwiseProblem, FillProblem, TransformProblem
from dnnbackend.planning.dispatch import Dispatcher, parse_options
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.planner import Planner
from dnnbackend.planning.pooling_cache import PoolingCache
from dnnbackend.planning.profiling import ProfileResult
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.planning.tuning_store import TuningStore
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.host import HOST
from dnnbackend.runtime.tensor import Tensor


class _Described(Exception):
    """Carries a problem out of the public method that was about to run it."""


def _stems(backend: type) -> dict[str, str]:
    """The public names in a class that look like hooks, by what comes before their ending."""
    names = (name for name in vars(backend) if name.endswith("_runners") and name[0] != "_")
    return {name.removesuffix("_runners"): name for name in names}


class Backend:
    name: ClassVar[str] = "unnamed"
    priority: ClassVar[int] = -1  # "auto" tries the highest first; the reference has 0
    OPERATIONS: ClassVar[tuple[str, ...]] = ()
    open_host: ClassVar[Callable[[], "Backend"]]  # the registry supplies it

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # A misspelt hook would never be called. One that is named like a hook in use is its helper.
        hooks, own = _stems(Backend), _stems(cls)
        for stem in own.keys() - hooks.keys():
            for near in {*difflib.get_close_matches(stem, hooks, n=1, cutoff=0.5)} - own.keys():
                message = f"{cls.__name__}.{own[stem]} is no hook; did you mean {hooks[near]}?"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def __init__(self, config: Config | None = None, *, allocator: Allocator | None = None) -> None:
        config = Config() if config is None else as_instance("config", config, Config)
        if allocator is not None:
            as_instance("allocator", allocator, Allocator)  # type: ignore[type-abstract]
        self.device = self.open_device(config.device)
        self.allocator = self.device.allocator if allocator is None else allocator
        self.tuning_store = TuningStore(config.tuning_dir)
        self._configure(config)

    def _configure(self, config: Config) -> None:
        self.config = config
        self.pooling_cache = PoolingCache(config)
        self.device.register_cache(self.pooling_cache)
        self._dispatcher: Dispatcher | None = Dispatcher(Planner(self))
        self._run: Callable[..., Tensor] = self._dispatcher.run

    def with_config(self, **changes: Any) -> Self:
        """The same backend, device and allocator under other settings."""
        self._open()
        config = Config(**{**attrs.asdict(self.config), **changes})
        if (config.backend, config.device) != (self.config.backend, self.config.device):
            raise ConfigError("with_config cannot change backend or device; call get_backend")
        other = copy.copy(self)
        if config.tuning_dir != self.config.tuning_dir:
            other.tuning_store = TuningStore(config.tuning_dir)
        other._configure(config)
        return other

    def close(self) -> None:
        """Finishes the device's work and drops the plans, and with them the library's objects."""
        if self._dispatcher is not None:
            self.device.synchronize()
            self._dispatcher.clear()
            self.pooling_cache.clear()
            self._dispatcher, self._run = None, self._refuse
            self.device.quarantine.clear()
            self.device.allocator.trim()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} on {self.device}>"

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InvalidArgumentError(f"the {self.name} backend is closed")

    def _open(self) -> Dispatcher:
        return self._dispatcher or self._refuse()

    # Planning ahead

    def problem(
        self, operation: str, /, *arguments: Any, in_place: bool = False, **keywords: Any
    ) -> Problem:
        """What the method `operation` would solve. A `TensorSpec` may stand in for a tensor.

        `in_place` says that the result will be written over an input, which specs cannot show.
        """
        dispatcher = self._open()
        if operation not in self.OPERATIONS:
            choices = suggest(operation, self.OPERATIONS)
            raise InvalidArgumentError(f"operation cannot be {abridged(operation)}; {choices}")
        for name in keywords.keys() & {"stream", "scratch", "algorithm"}:
            raise InvalidArgumentError(f"{name} is no part of a problem; give it to the plan")

        def describe(function: Any, inputs: Any, settings: Any, values: Any, options: Any) -> Any:
            out, *_ = parse_options(operation, options)
            problem = dispatcher.describe(function, inputs, settings, out)
            if as_flag("in_place", in_place):
                if not problem.operands.keys() & problem.signature.reusable:
                    raise InvalidArgumentError(f"in_place: {operation} has no input to write over")
                problem = problem.with_operands({}, in_place=True)
            for name, value in (values or {}).items():
                if value is not None and (name not in problem.SCALES or name in problem.scaled):
                    problem.stated_values[name] = value
            raise _Described(problem)

        stand_in = copy.copy(self)
        stand_in._run = describe
        stand_in.pooling_cache = PoolingCache(Config(pooling_cache=False))
        try:
            getattr(stand_in, operation)(*arguments, **keywords)
        except _Described as described:
            return as_instance("problem", described.args[0], Problem)
        raise InvalidArgumentError(f"{type(self).__name__}.{operation} states no problem")

    def plan(self, problem: Problem, *, algorithm: str | None = None) -> Plan:
        """Chooses and compiles, so that calling the plan only enqueues work."""
        values = as_instance("problem", problem, Problem).stated_values
        if not values:
            return self._open().planner.plan(problem, algorithm)
        # The cache gets a copy without the values, which may hold device memory.
        return self._open().planner.plan(attrs.evolve(problem), algorithm).with_defaults(values)

    def runners(self, problem: Problem) -> list[Runner]:
        """The algorithms and lowerings that the settings allow, best guess first."""
        return self._open().planner.runners(as_instance("problem", problem, Problem))

    def find(self, problem: Problem, **values: Any) -> list[ProfileResult]:
        """Times the runners on private buffers, fastest first, and stores the results.

        `values` are launch values, such as an RNN's lengths. By default they are made up.
        """
        dispatcher = self._open()
        values = as_instance("problem", problem, Problem).stated_values | values
        results = dispatcher.planner.find(attrs.evolve(problem), values)
        dispatcher.clear()  # later calls take the winner
        return results

    def plan_on_host(self, problem: Problem) -> Plan:
        """The plan that `host_fallback` runs."""
        host = Backend.open_host()
        # A reserve lies on the device, so the host's backward pass must run the forward again.
        names = (each.name for each in host.runners(problem) if not each.reserve_bytes)
        return host.plan(problem, algorithm=next(names, None))

    # What a backend supplies. Each `_runners` hook gives its best guess first.

    @classmethod
    def open_device(cls, ordinal: int) -> Device:
        """The backend's device, or `BackendUnavailableError`."""
        if ordinal:
            raise BackendUnavailableError(
                f"the {cls.name} backend has only device 0, not {ordinal}"
            )
        return HOST

    @classmethod
    def hardware_present(cls) -> bool:
        """Whether this machine has hardware for the backend, even if its library is missing."""
        return False

    @property
    def version(self) -> str:
        """The name and version of the library that computes."""
        return self.name

    def search(self, problem: Problem, call: Call, exhaustive: bool) -> None:
        """Runs the library's own tuning, before find mode times the runners.

        The call's operands are private, and may be overwritten. Memory comes from `self.allocator`.
        """

    def offered_runners(self, problem: Problem) -> Iterable[Runner]:
        """What the hook of the problem's family gives. A closed backend has nothing to offer."""
        hook = f"{problem.FAMILY}_runners"
        offered = (self._dispatcher and getattr(self, hook)(problem)) or ()
        if not isinstance(offered, Iterable):
            raise InvalidArgumentError(
                f"{type(self).__name__}.{hook} must yield its runners, not return a "
                f"{type(offered).__name__}"
            )
        label = f"what {type(self).__name__}.{hook} yields"
        return (as_instance(label, each, Runner) for each in offered)

    def convolution_runners(self, problem: ConvolutionProblem) -> Iterable[Runner]:
        return ()

    def fused_convolution_runners(self, problem: FusedConvolutionProblem) -> Iterable[Runner]:
        return ()

    def batch_norm_runners(self, problem: BatchNormProblem) -> Iterable[Runner]:
        return ()

    def pooling_runners(self, problem: PoolingProblem) -> Iterable[Runner]:
        return ()

    def lrn_runners(self, problem: LrnProblem) -> Iterable[Runner]:
        return ()

    def rnn_runners(self, problem: RnnProblem) -> Iterable[Runner]:
        return ()

    def ctc_runners(self, problem: CtcProblem) -> Iterable[Runner]:
        return ()

    def matmul_runners(self, problem: MatmulProblem) -> Iterable[Runner]:
        return ()

    def bias_gradient_runners(self, problem: BiasGradientProblem) -> Iterable[Runner]:
        return ()

    def activation_runners(self, problem: ActivationProblem) -> Iterable[Runner]:
        return ()

    def elementwise_runners(self, problem: ElementwiseProblem) -> Iterable[Runner]:
        return ()

    def transform_runners(self, problem: TransformProblem) -> Iterable[Runner]:
        return ()

    def fill_runners(self, problem: FillProblem) -> Iterable[Runner]:
        return ()

    def composite_runners(self, problem: CompositeProblem) -> Iterable[Runner]:
        """Bias add, pad, slice, concatenate, separable and quantized: the core builds these."""
        return ()
