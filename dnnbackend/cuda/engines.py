"""The engines that cuDNN's heuristics propose for a graph, as plain values."""

import attrs

from dnnbackend.cuda.bindings import Cudnn, is_refusal
from dnnbackend.cuda.descriptor import Descriptor, Knob
from dnnbackend.cuda.enums import Attribute, BehaviorNote, HeuristicMode, Kind, NumericalNote
from dnnbackend.errors import LibraryError
from dnnbackend.planning.runner import Trait
from dnnbackend.runtime.dtypes import DType, float32

_MOST_KNOBS = _MOST_NOTES = 32

_IMPRECISE = {NumericalNote.DOWN_CONVERT_INPUTS, NumericalNote.REDUCED_PRECISION_REDUCTION}
_TRAITS: dict[int, Trait] = {
    NumericalNote.FFT: Trait.FFT,
    **{note: Trait.WINOGRAD for note in NumericalNote if note.name.startswith("WINOGRAD")},
}


@attrs.frozen
class Engine:
    """An engine with its knobs set. It can be configured again for a graph of the same form."""

    index: int
    knobs: tuple[tuple[int, int], ...]  # type and value
    numerical_notes: frozenset[int]
    behavior_notes: frozenset[int]
    workspace_bytes: int

    @property
    def name(self) -> str:
        """The engine's index and knobs, written as in cuDNN's own logs and errata."""
        return f"eng{self.index}" + "".join(f"_k{knob}={value}" for knob, value in self.knobs)

    @property
    def is_precise(self) -> bool:
        """Whether it neither down-converts its inputs nor reduces in lower precision."""
        return not self.numerical_notes & _IMPRECISE

    @property
    def is_precompiled(self) -> bool:
        return BehaviorNote.RUNTIME_COMPILATION not in self.behavior_notes

    @property
    def is_deterministic(self) -> bool:
        return NumericalNote.NONDETERMINISTIC not in self.numerical_notes

    def traits(self, dtype: DType) -> frozenset[Trait]:
        traits = {_TRAITS[note] for note in self.numerical_notes if note in _TRAITS}
        if dtype == float32 and NumericalNote.TENSOR_CORE in self.numerical_notes:
            traits.add(Trait.TF32)
        return frozenset(traits)

    def configure(self, cudnn: Cudnn, graph: Descriptor) -> Descriptor:
        engine = Descriptor(
            cudnn, Kind.ENGINE, ENGINE_OPERATION_GRAPH=graph, ENGINE_GLOBAL_INDEX=self.index
        )
        choices = [
            Descriptor(
                cudnn,
                Kind.KNOB_CHOICE,
                KNOB_CHOICE_KNOB_TYPE=Knob(knob),
                KNOB_CHOICE_KNOB_VALUE=value,
            )
            for knob, value in self.knobs
        ]
        return Descriptor(
            cudnn, Kind.ENGINECFG, ENGINECFG_ENGINE=engine, ENGINECFG_KNOB_CHOICES=choices
        )


def _read(config: Descriptor, choices: list[Descriptor]) -> Engine:
    [engine] = config.children(Attribute.ENGINECFG_ENGINE, Kind.ENGINE, 1)
    knobs = [
        (
            choice.numbers(Attribute.KNOB_CHOICE_KNOB_TYPE, Knob)[0],
            choice.numbers(Attribute.KNOB_CHOICE_KNOB_VALUE)[0],
        )
        for choice in config.fill(Attribute.ENGINECFG_KNOB_CHOICES, choices)
    ]
    return Engine(
        engine.numbers(Attribute.ENGINE_GLOBAL_INDEX)[0],
        tuple(sorted(knobs)),
        frozenset(engine.numbers(Attribute.ENGINE_NUMERICAL_NOTE, NumericalNote, _MOST_NOTES)),
        frozenset(engine.numbers(Attribute.ENGINE_BEHAVIOR_NOTE, BehaviorNote, _MOST_NOTES)),
        config.numbers(Attribute.ENGINECFG_WORKSPACE_SIZE)[0],
    )


def proposed_engines(cudnn: Cudnn, graph: Descriptor, mode: HeuristicMode) -> tuple[Engine, ...]:
    """The engines that a heuristic proposes for the graph, from its predicted fastest down."""
    heuristic = Descriptor(
        cudnn, Kind.ENGINEHEUR, ENGINEHEUR_OPERATION_GRAPH=graph, ENGINEHEUR_MODE=mode
    )
    # Reuse these blanks: creating them for each engine would take most of the planning time.
    choices = [Descriptor(cudnn, Kind.KNOB_CHOICE) for _ in range(_MOST_KNOBS)]
    engines = []
    for config in heuristic.children(Attribute.ENGINEHEUR_RESULTS, Kind.ENGINECFG):
        try:
            engines.append(_read(config, choices))
        except LibraryError as error:
            if not is_refusal(error):
                raise
    return tuple(engines)
