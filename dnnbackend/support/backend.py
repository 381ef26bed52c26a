"""The half of `DnnSupport` that backends fill in, and that frameworks plan with."""

import contextlib
import copy
import difflib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self, TypeVar, cast

import attrs

from dnnbackend.arguments import abridged, as_function, as_instance, suggest
from dnnbackend.config import Config, changed, launchers
from dnnbackend.driver.recording import recorded
from dnnbackend.errors import (
    BackendUnavailableError,
    ConfigError,
    DnnError,
    InvalidArgumentError,
    UnsupportedError,
)
from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.bias import BiasGradientProblem
from dnnbackend.ops.chain import ChainProblem
from dnnbackend.ops.composite import CompositeProblem
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionProblem
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.excitation import ExcitationProblem
from dnnbackend.ops.features import BASE_FEATURES
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.methods import NO_OPTIONS, Methods, Operand
from dnnbackend.ops.operation import Operation, Result, operations
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.prologue import PrologueProblem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.tensor import ElementwiseProblem, FillProblem, TransformProblem
from dnnbackend.planning.dispatch import Dispatcher
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.planner import Planner
from dnnbackend.planning.profiling import ProfileResult
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.planning.shipped import open_shipped
from dnnbackend.planning.tuning_store import TuningStore
from dnnbackend.programs.compiling import compile_program
from dnnbackend.programs.program import Program
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dlpack import DeviceType
from dnnbackend.runtime.host import HOST
from dnnbackend.runtime.spec import Layout
from dnnbackend.support import catalogue, hosts
from dnnbackend.support.pooling_cache import PoolingCache

_Result = TypeVar("_Result")

Hook = Callable[[Any, Any], Iterable[Runner]]  # of a backend and a problem

_MOST_DEVICES = 64  # that `device_count` tries to open

_offers: dict[str, dict[type, dict[object, Hook]]] = {}  # by family, and then by backend class


def _families() -> set[str]:
    return {operation.problem.FAMILY for operation in operations().values()}


def _as_problem(problem: object) -> Problem:
    return as_instance("problem", problem, Problem)  # type: ignore[type-abstract]


def _checked(hook: str, offered: object) -> Iterable[Runner]:
    offered = offered or ()
    if not isinstance(offered, Iterable):
        kind = type(offered).__name__
        raise InvalidArgumentError(f"{hook} must yield its runners, not return a {kind}")
    return (as_instance(f"what {hook} yields", each, Runner) for each in offered)


class Backend(Methods):
    """Opens and closes a backend, plans ahead, and declares the hooks that subclasses override."""

    name: ClassVar[str] = "unnamed"
    priority: ClassVar[int] = -1  # "auto" tries the highest first; the reference has 0
    # What `host_fallback` computes with. It is a name, since that backend derives from this class.
    host_backend: ClassVar[str] = "dnnbackend.reference:ReferenceSupport"

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Warns of a misspelt hook, which would never be called."""
        super().__init_subclass__(**keywords)
        names = [name for name in vars(cls) if name.endswith("_runners") and name[0] != "_"]
        own = {name.removesuffix("_runners") for name in names if not hasattr(Backend, name)}
        families = _families()
        for stem in own - families:
            near = difflib.get_close_matches(stem, families, n=1, cutoff=0.5)
            # Do not warn if the class also has the similar hook: the name is probably a helper.
            if near and f"{near[0]}_runners" not in names:
                hint = f"did you mean {near[0]}_runners?"
                message = f"{cls.__name__}.{stem}_runners is no hook; {hint}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def __init__(self, config: Config | None = None, *, allocator: Allocator | None = None) -> None:
        config = Config() if config is None else as_instance("config", config, Config)
        if allocator is not None:
            as_instance("allocator", allocator, Allocator)  # type: ignore[type-abstract]
        ordinal = self._ordinal_for(config.device)
        self.device = self.open_device(ordinal)
        self.allocator = self.device.allocator if allocator is None else allocator
        self.tuning_store = TuningStore(config.tuning_dir)
        self._shipped_tuning = open_shipped(config.shipped_tuning)
        self._configure(changed(config, device=ordinal))

    @classmethod
    def _ordinal_for(cls, device: int | str) -> int:
        if isinstance(device, int):
            return device
        # Every rank shares the host, and a launcher may show each rank only its own GPU.
        if (rank := launchers.local_rank()) and cls.device_count() == 1:
            return 0 if launchers.hides_devices() or cls._runs_on_the_host() else rank
        return rank

    @classmethod
    def _may_use_memory(cls, dlpack_type: int) -> bool:
        """False if it is known, without opening a device, that none can use this kind of memory."""
        return True

    @classmethod
    def _runs_on_the_host(cls) -> bool:
        return cls._may_use_memory(DeviceType.CPU) and cls.open_device(0).is_host

    def _configure(self, config: Config) -> None:
        self.config = config
        self._rules_hosts = hosts.RulesHosts(self, Backend)
        self._copies_for_rules: dict[Config, Self] = {}
        self.pooling_cache = PoolingCache(config)
        self.device.register_cache(self.pooling_cache)
        planner = Planner(self, wrap_launch=recorded if config.log_commands else None)
        self._dispatcher: Dispatcher | None = Dispatcher(planner)
        if type(self).run_operation is Backend.run_operation:
            vars(self)["run_operation"] = self._dispatcher.run  # saves a frame in every call

    def _for_planning(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        """Wraps a function that runs this backend's hooks, or prepares their runners."""
        return self.device.bound(function)

    def with_config(self, **changes: Any) -> Self:
        """A copy of this backend with some `Config` fields changed, and with its own plans.

        It shares the device and the allocator.

        Raises:
            ConfigError: A field is unknown or invalid, or is `backend` or `device`.
        """
        self._open()
        config = changed(self.config, **changes)
        if (config.backend, config.device) != (self.config.backend, self.config.device):
            raise ConfigError("with_config cannot change backend or device; call get_backend")
        other = copy.copy(self)
        if config.shipped_tuning != self.config.shipped_tuning:
            other._shipped_tuning = open_shipped(config.shipped_tuning)
        if config.tuning_dir != self.config.tuning_dir:
            other.tuning_store = TuningStore(config.tuning_dir)
        other._configure(config)
        return other

    def _with_rule_settings(self, config: Config) -> Self:
        """This backend under a rule's settings, so that its hooks find them in `self.config`."""
        if config is self.config or self._dispatcher is None:
            return self
        if config not in self._copies_for_rules:
            fields = attrs.asdict(config, recurse=False)
            changes = {k: v for k, v in fields.items() if v != getattr(self.config, k)}
            self._copies_for_rules.setdefault(config, self.with_config(**changes))
        return self._copies_for_rules[config]

    def close(self) -> None:
        """Waits for the device, and frees the plans and cached memory. Later calls are refused."""
        if self._dispatcher is not None:
            self.device.synchronize()
            self._drop_plans_and_handles()
            self.device.quarantine.clear()
            self.device.allocator.trim()

    def _drop_plans_and_handles(self) -> None:
        """Drops what this object holds. Unlike a subclass's `close`, it frees nothing shared."""
        self._open().clear()
        self.pooling_cache.clear()
        self._rules_hosts.close()
        while self._copies_for_rules:
            self._copies_for_rules.popitem()[1]._drop_plans_and_handles()
        self._dispatcher = None
        vars(self).pop("run_operation", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} on {self.device}>"

    def _refuse(self) -> NoReturn:
        raise InvalidArgumentError(f"the {self.name} backend is closed")

    def _open(self) -> Dispatcher:
        return self._dispatcher or self._refuse()

    def run_operation(
        self,
        operation: Operation[Result],
        inputs: Sequence[Operand],
        settings: tuple[Any, ...] = (),
        values: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] = NO_OPTIONS,
    ) -> Result:
        """Enqueues a call of any operation. Each operation's own function calls this.

        Args:
            operation: A registered `Operation`.
            inputs: A tensor, or None, for each of `operation.inputs`.
            settings: The hashable arguments that `operation.describe` takes after the inputs.
            values: The launch values, by name.
            options: The caller's `out`, `stream`, `scratch` and `algorithm`.

        Returns:
            The output, or the operation's named tuple.

        Raises:
            InvalidArgumentError: The call is wrong on every backend.
            UnsupportedError: This backend cannot run it.
        """
        return cast(Result, self._open().run(operation, inputs, settings, values, options))

    # Planning ahead

    def plan(self, problem: Problem, *, algorithm: str | None = None) -> Plan:
        """Chooses an algorithm and compiles it, so that calling the plan only enqueues work.

        Args:
            problem: From `support.problem`.
            algorithm: The name of a runner or a lowering, to pin it.

        Raises:
            UnsupportedError: Nothing can run the problem. It lists each candidate's reason.
            InvalidArgumentError: `algorithm` is not on offer for the problem.
            CaptureError: The problem is new, and a graph is being captured.
        """
        values = _as_problem(problem).stated_values
        if not values:
            return self._open().planner.plan(problem, algorithm)
        # The cache gets a copy without the values, which may hold device memory.
        return self._open().planner.plan(attrs.evolve(problem), algorithm).with_defaults(values)

    def runners(self, problem: Problem) -> list[Runner]:
        """The algorithms and lowerings that the settings allow for a problem, best first.

        Nothing is compiled, so one may still refuse when it is planned. To use one, give its
        `name` to `plan`. The list is empty if the problem is unsupported.
        """
        return self._open().planner.runners(_as_problem(problem))

    def find(self, problem: Problem, **values: Any) -> list[ProfileResult]:
        """Times the runners on private buffers, and stores the results for later calls.

        Args:
            problem: From `support.problem`.
            **values: Launch values, such as an RNN's lengths. Any that are left out are made up.

        Returns:
            A result for each runner that was timed, fastest first.

        Raises:
            UnsupportedError: Nothing can run the problem.
            OutOfMemoryError: The private buffers could not be allocated.
            CaptureError: A graph is being captured.
        """
        dispatcher = self._open()
        values = _as_problem(problem).stated_values | values
        results = dispatcher.planner.find(attrs.evolve(problem), values)
        dispatcher.clear()  # later calls take the winner
        return results

    def compile(
        self,
        function: Callable[..., Any],
        *examples: Operand,
        freeze: bool = True,
        share: Program | None = None,
    ) -> Program:
        """Turns a function that calls this backend's methods into one optimised launch.

        Args:
            function: It is called once, on symbolic tensors. It returns a tensor, or tuples, lists
                and dicts of tensors. The tensors that it closes over are constants.
            *examples: A tensor or a `TensorSpec` for each of its arguments.
            freeze: Whether to copy the constants now. Otherwise every call reads them in place.
            share: An earlier program. Whatever it derived from the same tensors is used again.

        Raises:
            InvalidArgumentError: The function reads a symbolic tensor, writes to a constant, uses
                values from the host, or makes a call that is wrong on every backend.
            UnsupportedError: This backend cannot run one of its calls.
            CaptureError: A graph is being captured.
        """
        return compile_program(self._open().planner, function, examples, freeze, share)

    def plan_on_host(self, problem: Problem) -> Plan:
        """The plan that `host_fallback` runs."""
        backend: Callable[[Config], Backend] = catalogue.load(self.host_backend, Backend)
        config = Config(deterministic=self.config.deterministic)
        return hosts.plan_on(hosts.open_host(backend, config), problem)

    # What a backend supplies. Each `_runners` hook gives its best guess first.

    @classmethod
    def open_device(cls, ordinal: int) -> Device:
        """Returns the backend's device of this number, or raises `BackendUnavailableError`."""
        if ordinal:
            raise BackendUnavailableError(
                f"the {cls.name} backend has only device 0, not {ordinal}"
            )
        return HOST

    @classmethod
    def device_count(cls) -> int:
        """How many devices `open_device` can open here; 0 if the backend is unusable.

        By default it opens each in turn. Override it where that is costly.
        """
        count = 0
        with contextlib.suppress(BackendUnavailableError):
            while count < _MOST_DEVICES:
                is_host = cls.open_device(count).is_host
                count += 1
                if is_host:
                    break
        return count

    @classmethod
    def hardware_present(cls) -> bool:
        """Whether it ought to work here, as where its GPU is. If it does not, `auto` then warns."""
        return False

    @property
    def version(self) -> str:
        """The name and version of the library that computes."""
        return self.name

    def preferred_layout(self, problem: ConvolutionBase) -> Layout | str | None:
        """The layout in which a convolution runs fastest, whichever one it is stated in.

        `compile` keeps a program's images and filters in that layout. None leaves them alone.
        """
        return None

    def search(self, problem: Problem, call: Call, exhaustive: bool) -> None:
        """Runs the library's own tuning, before find mode times the runners.

        The call's operands are private, and may be overwritten. Memory comes from `self.allocator`.
        """

    @classmethod
    def offer(cls, family: str, runners: Hook) -> None:
        """Adds runners to this backend class and its subclasses, without subclassing it.

        They rank before the class's own. Offer them before the family's problems are first
        planned, since backends cache their plans.

        Args:
            family: The `FAMILY` of a problem class.
            runners: Like a hook: it takes the backend and a problem, and yields runners.

        Raises:
            InvalidArgumentError: No registered operation has that family.
        """
        if family not in (families := sorted(_families())):
            choices = suggest(family, families)
            raise InvalidArgumentError(f"family cannot be {abridged(family)}; {choices}")
        as_function("runners", runners)
        # A top-level function replaces its earlier self when its module is reloaded.
        name = getattr(runners, "__qualname__", "")
        key = (runners.__module__, name) if name.isidentifier() else runners
        _offers.setdefault(family, {}).setdefault(cls, {})[key] = runners

    def offered_runners(self, problem: Problem) -> Iterable[Runner]:
        """Those from `offer`, and then from the family's hook. A closed backend has none."""
        if self._dispatcher is None:
            return
        if by_class := _offers.get(problem.FAMILY):
            for base in type(self).__mro__:
                for offered in by_class.get(base, {}).values():
                    yield from _checked(f"{offered!r}", offered(self, problem))
        name = f"{problem.FAMILY}_runners"
        hook = getattr(self, name, self.default_runners)
        try:
            yield from _checked(f"{type(self).__name__}.{name}", hook(problem))
        except Exception as error:
            # A plug-in's hook may be older than an option of its family, and trip over it.
            newer = problem.features - BASE_FEATURES
            is_plug_in = not getattr(hook, "__module__", "").startswith("dnnbackend.")
            if isinstance(error, DnnError) or not (newer and is_plug_in and hasattr(Backend, name)):
                raise
            raise UnsupportedError(f"raised {error!r} for {', '.join(sorted(newer))}") from error

    def default_runners(self, problem: Problem) -> Iterable[Runner]:
        """The hook for any family that has none of its own in this class."""
        return ()

    def convolution_runners(self, problem: ConvolutionProblem) -> Iterable[Runner]:
        """The kinds `forward`, `backward_data` and `backward_filter`."""
        return ()

    def fused_convolution_runners(self, problem: FusedConvolutionProblem) -> Iterable[Runner]:
        """Optional: without one, the core runs a fusion's parts separately."""
        return ()

    def batch_norm_runners(self, problem: BatchNormProblem) -> Iterable[Runner]:
        """The kinds `inference`, `training` and `backward`."""
        return ()

    def pooling_runners(self, problem: PoolingProblem) -> Iterable[Runner]:
        """The kinds `forward`, `training` and `backward`."""
        return ()

    def lrn_runners(self, problem: LrnProblem) -> Iterable[Runner]:
        """The kinds `forward` and `backward`."""
        return ()

    def rnn_runners(self, problem: RnnProblem) -> Iterable[Runner]:
        """The kinds `inference`, `training` and `backward`."""
        return ()

    def ctc_runners(self, problem: CtcProblem) -> Iterable[Runner]:
        """The CTC loss and its gradient."""
        return ()

    def matmul_runners(self, problem: MatmulProblem) -> Iterable[Runner]:
        """Optional for single matrices, which the core can run as convolutions."""
        return ()

    def bias_gradient_runners(self, problem: BiasGradientProblem) -> Iterable[Runner]:
        """`convolve_backward_bias`."""
        return ()

    def activation_runners(self, problem: ActivationProblem) -> Iterable[Runner]:
        """The kinds `forward` and `backward`."""
        return ()

    def elementwise_runners(self, problem: ElementwiseProblem) -> Iterable[Runner]:
        """Add, multiply, min and max, which many lowerings need. The core can build the rest."""
        return ()

    def transform_runners(self, problem: TransformProblem) -> Iterable[Runner]:
        """Copies between strides and types. Most lowerings need these."""
        return ()

    def fill_runners(self, problem: FillProblem) -> Iterable[Runner]:
        """Sets a tensor to one value. Padding and empty problems need this."""
        return ()

    def pointwise_chain_runners(self, problem: ChainProblem) -> Iterable[Runner]:
        """Optional: without one, a program runs its pointwise steps one by one."""
        return ()

    def prologue_runners(self, problem: PrologueProblem) -> Iterable[Runner]:
        """Optional: without one, a program runs a convolution apart from the steps before it."""
        return ()

    def excitation_runners(self, problem: ExcitationProblem) -> Iterable[Runner]:
        """Optional: without one, a program runs a squeeze-and-excite gate's parts separately."""
        return ()

    def composite_runners(self, problem: CompositeProblem) -> Iterable[Runner]:
        """Bias add, pad, slice, concatenate, separable and quantized: the core builds these."""
        return ()
