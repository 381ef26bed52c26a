"""The options and operand properties that a runner must say it handles."""

from enum import StrEnum

from dnnbackend.runtime.dtypes import DTYPES


class Feature(StrEnum):
    """Something that is not plain about a problem. A runner lists those that it handles.

    This list is closed. Any further feature is a string that its operation declares, so a runner
    with `handles=set(Feature)` is never given an option that its author did not know.
    """

    PADDING = "padding"
    ASYMMETRIC = "asymmetric"
    STRIDE = "stride"
    DILATION = "dilation"
    GROUPS = "groups"
    FLIP = "flip"
    CEIL_MODE = "ceil_mode"
    ACCUMULATE = "accumulate"
    BIAS = "bias"
    BATCH_NORM = "batch_norm"
    PER_ACTIVATION = "per_activation"
    SIDE_INPUT = "side_input"
    ACTIVATION = "activation"
    SCALED = "scaled"
    FROZEN = "frozen"
    INDICES = "indices"
    BIDIRECTIONAL = "bidirectional"
    SKIP_INPUT = "skip_input"
    PROJECTION = "projection"
    DROPOUT = "dropout"
    BROADCAST = "broadcast"
    INTEGER = "integer"
    CHANNELS_LAST = "channels_last"
    STRIDED = "strided"
    UNALIGNED = "unaligned"
    IN_PLACE = "in_place"
    LARGE = "large"


BASE_FEATURES: frozenset[str] = frozenset(Feature)

# This list is closed too. Any further type is a feature of the problems that use it.
BASE_DTYPES = frozenset(
    {"float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "uint8"}
)
DTYPE_FEATURES = {dtype: str(dtype) for dtype in DTYPES if str(dtype) not in BASE_DTYPES}
# The `handles` of code that copies or fills tensors of every type.
WITH_ANY_TYPE = BASE_FEATURES.union(DTYPE_FEATURES.values())
