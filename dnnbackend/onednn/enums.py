"""oneDNN's constants. A member is named as in the header, but for a prefix."""

from enum import IntEnum, IntFlag


class Status(IntEnum):
    SUCCESS = 0
    OUT_OF_MEMORY = 1
    INVALID_ARGUMENTS = 2
    UNIMPLEMENTED = 3
    LAST_IMPL_REACHED = 4
    RUNTIME_ERROR = 5


class Runtime(IntEnum):
    SEQ = 1
    OMP = 2
    TBB = 4


class DataType(IntEnum):
    F16 = 1
    BF16 = 2
    F32 = 3
    S32 = 4
    S8 = 5
    U8 = 6


class Setting(IntEnum):
    """The only member that we use of each of several enums."""

    CPU = 1
    STREAM_IN_ORDER = 1
    FORMAT_TAG_ANY = 1
    FPMATH_MODE_STRICT = 0
    SCRATCHPAD_MODE_USER = 1


class Query(IntEnum):
    IMPL_INFO_STR = 8
    EXEC_ARG_MD = 255


class Propagation(IntEnum):
    FORWARD_TRAINING = 64
    FORWARD_INFERENCE = 96
    BACKWARD = 128
    BACKWARD_DATA = 160


class Algorithm(IntEnum):
    CONVOLUTION_DIRECT = 0x1
    DECONVOLUTION_DIRECT = 0xA
    ELTWISE_RELU = 0x20
    ELTWISE_TANH = 0x21
    ELTWISE_ELU = 0x22
    ELTWISE_ABS = 0x24
    ELTWISE_SQRT = 0x25
    ELTWISE_LINEAR = 0x26
    ELTWISE_HARDSIGMOID = 0x28
    ELTWISE_LOGISTIC = 0x29
    ELTWISE_GELU_TANH = 0x2B
    ELTWISE_SWISH = 0x2C
    ELTWISE_CLIP_V2 = 0x2F
    ELTWISE_GELU_ERF = 0x31
    ELTWISE_HARDSWISH = 0x34
    POOLING_MAX = 0x1FF
    POOLING_AVG_INCLUDE_PADDING = 0x2FF
    POOLING_AVG_EXCLUDE_PADDING = 0x3FF
    LRN_ACROSS_CHANNELS = 0xAFF
    LRN_WITHIN_CHANNEL = 0xBFF
    BINARY_ADD = 0x1FFF0
    BINARY_MUL = 0x1FFF1
    BINARY_MAX = 0x1FFF2
    BINARY_DIV = 0x1FFF4
    BINARY_SUB = 0x1FFF5
    RESAMPLING_NEAREST = 0x2FFF0
    RESAMPLING_LINEAR = 0x2FFF1
    REDUCTION_MIN = 0x2FFF3
    REDUCTION_SUM = 0x2FFF4
    SOFTMAX_ACCURATE = 0x30000
    SOFTMAX_LOG = 0x30001


class Normalization(IntFlag):
    USE_GLOBAL_STATS = 1
    USE_SCALE = 2
    USE_SHIFT = 4


class Direction(IntEnum):
    UNIDIRECTIONAL_LEFT2RIGHT = 1
    BIDIRECTIONAL_CONCAT = 3


class Arg(IntEnum):
    """The role of an operand in a primitive."""

    SRC = 1
    SRC_1 = SRC_ITER = 2
    SRC_ITER_C = 3
    DST = 17
    DST_ITER = 18
    DST_ITER_C = 19
    WEIGHTS = 33
    WEIGHTS_ITER = 34
    BIAS = 41
    MEAN = 49
    VARIANCE = 50
    SCALE = 51
    SHIFT = 52
    WORKSPACE = 64
    SCRATCHPAD = 80
    DIFF_SRC = 129
    DIFF_SRC_ITER = 130
    DIFF_SRC_ITER_C = 131
    DIFF_DST = 145
    DIFF_DST_ITER = 146
    DIFF_DST_ITER_C = 147
    DIFF_WEIGHTS = 161
    DIFF_WEIGHTS_ITER = 162
    DIFF_BIAS = 169
    DIFF_SCALE = 255
    DIFF_SHIFT = 256
    ATTR_MULTIPLE_POST_OP_BASE = 32768
