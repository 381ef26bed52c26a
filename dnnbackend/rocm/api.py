"""The part of miopen.h that we use. A test compares all of it with the real header.

A class is named after its C type, `miopen<Name>_t`, and a member ends like its C constant.
"""

import ctypes
from ctypes import POINTER, c_bool, c_double, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from enum import IntEnum
from typing import Any


class Status(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    INVALID_VALUE = 2
    BAD_PARM = 3
    ALLOC_FAILED = 4
    INTERNAL_ERROR = 5
    NOT_IMPLEMENTED = 6
    UNKNOWN_ERROR = 7
    UNSUPPORTED_OP = 8
    GPU_OPERATIONS_SKIPPED = 9
    VERSION_MISMATCH = 10


class DataType(IntEnum):
    HALF = 0
    FLOAT = 1
    INT32 = 2
    INT8 = 3
    BFLOAT16 = 5


class TensorLayout(IntEnum):
    NCHW = 0
    NHWC = 1
    NCDHW = 7
    NDHWC = 8


class ConvolutionMode(IntEnum):
    CONVOLUTION = 0


class ConvolutionAttrib(IntEnum):
    FP16_ALT_IMPL = 0
    DETERMINISTIC = 1


# ROCm 10 adds this attribute and its values. The headers that we test against lack them.
MATH_TYPE_ATTRIBUTE, MATH_ALLOWS_TF32, MATH_IS_STRICT = 3, 0, 1


class ConvAlgorithm(IntEnum):
    GEMM = 0
    DIRECT = 1
    FFT = 2
    WINOGRAD = 3
    IMPLICIT_GEMM = 5


class ConvolutionFindMode(IntEnum):
    NORMAL = 1


class ProblemDirection(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    BACKWARD_WEIGHTS = 2


class TensorArgumentId(IntEnum):
    CONVOLUTION_X = 1
    CONVOLUTION_W = 2
    CONVOLUTION_Y = 3


class PoolingMode(IntEnum):
    MAX = 0
    AVERAGE = 1
    AVERAGE_INCLUSIVE = 2


class IndexType(IntEnum):
    UINT32 = 2


class PoolingWorkspaceIndexMode(IntEnum):
    IMAGE = 1


class LRNMode(IntEnum):
    WITHIN_CHANNEL = 0
    CROSS_CHANNEL = 1


class BatchNormMode(IntEnum):
    PER_ACTIVATION = 0
    SPATIAL = 1


class ActivationMode(IntEnum):
    LOGISTIC = 1
    TANH = 2
    RELU = 3
    SOFT_RELU = 4
    ABS = 5
    CLIPPED_RELU = 7
    LEAKY_RELU = 8
    ELU = 9


class FusionDirection(IntEnum):
    VERTICAL_FUSION = 0


class RNNMode(IntEnum):
    RELU = 0
    TANH = 1
    LSTM = 2
    GRU = 3


class RNNInputMode(IntEnum):
    LINEAR = 0
    SKIP = 1


class RNNDirectionMode(IntEnum):
    UNIDIRECTION = 0
    BIDIRECTION = 1


class RNNBiasMode(IntEnum):
    NO_BIAS = 0
    WITH_BIAS = 1


class RNNAlgo(IntEnum):
    DEFAULT = 0


class CTCLossAlgo(IntEnum):
    DETERMINISTIC = 0


class SoftmaxAlgorithm(IntEnum):
    ACCURATE = 1
    LOG = 2


class SoftmaxMode(IntEnum):
    CHANNEL = 1


class ReduceTensorOp(IntEnum):
    ADD = 0
    MIN = 2
    MAX = 3
    AVG = 5


class NanPropagation(IntEnum):
    PROPAGATE_NAN = 1


class ReduceTensorIndices(IntEnum):
    NO_INDICES = 0


class IndicesType(IntEnum):
    MIOPEN_32BIT_INDICES = 0


class NormMode(IntEnum):
    ELEMENTWISE_AFFINE = 0
    WEIGHT_BIAS = 1
    ELEMENTWISE_AFFINE_T5 = 4
    WEIGHT_BIAS_T5 = 5


class ConvSolution(ctypes.Structure):
    _fields_ = (
        ("time", c_float),
        ("workspace_size", c_size_t),
        ("solution_id", c_uint64),
        ("algorithm", c_int),
    )


# The first argument of both is a context that we do not use.
AllocatorFunction = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)
DeallocatorFunction = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)

# The alpha and beta of every call: host floats, for 16-bit data too. MIOpen takes only 1 and 0.
ONE, ZERO = ctypes.byref(c_float(1)), ctypes.byref(c_float(0))

_object = _data = _scalar = _stream = c_void_p
_enum = c_int
_new, _ints, _size_out = POINTER(c_void_p), POINTER(c_int), POINTER(c_size_t)
_tensor = (_object, _data)
_sequence = (POINTER(_object), _data)  # a descriptor for each step
_workspace = (_data, c_size_t)
_norm_parameters = (_data,) * 4  # scale, offset, mean, variance
_activation_parameters = (c_double,) * 3

Signatures = dict[str, tuple[Any, ...]]


def _lifetime(kind: str, *settings: Any) -> Signatures:
    return {f"miopenCreate{kind}": (_new, *settings), f"miopenDestroy{kind}": (_object,)}


def _immediate(direction: str) -> Signatures:
    prefix = f"miopenConvolution{direction}"
    problem = (_object,) * 5  # handle, two inputs, convolution, output
    operands = (*_tensor, *_tensor, _object, *_tensor)
    return {
        f"{prefix}GetSolution": (*problem, c_size_t, _size_out, POINTER(ConvSolution)),
        f"{prefix}GetSolutionWorkspaceSize": (*problem, c_uint64, _size_out),
        f"{prefix}CompileSolution": (*problem, c_uint64),
        f"{prefix}Immediate": (_object, *operands, *_workspace, c_uint64),
    }


_BASICS: Signatures = {
    "miopenGetVersion": (_size_out,) * 3,
    "miopenCreateWithStream": (_new, _stream),
    "miopenSetStream": (_object, _stream),
    "miopenSetAllocator": (_object, AllocatorFunction, DeallocatorFunction, c_void_p),
    "miopenDestroy": (_object,),
    **_lifetime("TensorDescriptor"),
    "miopenSetTensorDescriptor": (_object, _enum, c_int, _ints, _ints),
    "miopenSetNdTensorDescriptorWithLayout": (_object, _enum, _enum, _ints, c_int),
}

_CONVOLUTION: Signatures = {
    **_lifetime("ConvolutionDescriptor"),
    "miopenInitConvolutionNdDescriptor": (_object, c_int, _ints, _ints, _ints, _enum),
    "miopenSetConvolutionGroupCount": (_object, c_int),
    "miopenSetConvolutionAttribute": (_object, _enum, c_int),
    **_immediate("Forward"),
    **_immediate("BackwardData"),
    **_immediate("BackwardWeights"),
}

_FIND: Signatures = {
    "miopenSetConvolutionFindMode": (_object, _enum),
    "miopenCreateConvProblem": (_new, _object, _enum),
    "miopenDestroyProblem": (_object,),
    "miopenSetProblemTensorDescriptor": (_object, _enum, _object),
    **_lifetime("FindOptions"),
    "miopenSetFindOptionTuning": (_object, c_int),
    "miopenSetFindOptionWorkspaceLimit": (_object, c_size_t),
    "miopenSetFindOptionPreallocatedTensor": (_object, _enum, _data),
    "miopenFindSolutions": (_object, _object, _object, _new, _size_out, c_size_t),
    "miopenDestroySolution": (_object,),
}

_op_args = (_object, _object, _scalar, _scalar)
_FUSION: Signatures = {
    **_lifetime("FusionPlan", _enum, _object),
    **_lifetime("OperatorArgs"),
    "miopenCreateOpConvForward": (_object, _new, _object, _object),
    "miopenCreateOpBiasForward": (_object, _new, _object),
    "miopenCreateOpBatchNormInference": (_object, _new, _enum, _object),
    "miopenCreateOpActivationForward": (_object, _new, _enum),
    "miopenSetOpArgsConvForward": (*_op_args, _data),
    "miopenSetOpArgsBiasForward": (*_op_args, _data),
    "miopenSetOpArgsBatchNormInference": (*_op_args, *_norm_parameters, c_double),
    "miopenSetOpArgsActivForward": (*_op_args, *_activation_parameters),
    "miopenCreateOpBatchNormForward": (_object, _new, _enum, c_bool),
    "miopenCreateOpBatchNormBackward": (_object, _new, _enum),
    "miopenCreateOpActivationBackward": (_object, _new, _enum),
    "miopenSetOpArgsBatchNormForward": (*_op_args, *(_data,) * 6, c_double, c_double),
    "miopenSetOpArgsBatchNormBackward": (*_op_args, *(_data,) * 7),
    "miopenSetOpArgsActivBackward": (*_op_args, _data, _data, *_activation_parameters),
    "miopenCompileFusionPlan": (_object, _object),
    "miopenExecuteFusionPlan": (_object, _object, *_tensor, *_tensor, _object),
    "miopenExecuteFusionPlan_v2": (_object, _object, *_tensor, *_tensor, _object, *_workspace),
    "miopenFusionPlanGetWorkSpaceSize": (_object, _object, _size_out, _enum),
}

_BATCH_NORM: Signatures = {
    "miopenBatchNormalizationForwardInference": (
        *(_object, _enum, _scalar, _scalar, *_tensor, *_tensor),
        *(_object, *_norm_parameters, c_double),
    ),
    "miopenBatchNormalizationForwardTraining": (
        *(_object, _enum, _scalar, _scalar, *_tensor, *_tensor),
        *(_object, _data, _data, c_double, _data, _data, c_double, _data, _data),
    ),
    "miopenBatchNormalizationBackward": (
        *(_object, _enum, *(_scalar,) * 4, *_tensor * 3),
        *(_object, _data, _data, _data, c_double, _data, _data),
    ),
}

_x_to_y = (_object, _object, _scalar, *_tensor, _scalar, *_tensor)
_dy_to_dx = (_object, _object, _scalar, *_tensor * 3, _scalar, *_tensor)  # y, dy, x; dx
_POOLING: Signatures = {
    **_lifetime("PoolingDescriptor"),
    "miopenSetNdPoolingDescriptor": (_object, _enum, c_int, _ints, _ints, _ints),
    "miopenPoolingForward": (*_x_to_y, c_bool, *_workspace),
    "miopenSetPoolingIndexType": (_object, _enum),
    "miopenSetPoolingWorkSpaceIndexMode": (_object, _enum),
    "miopenPoolingBackward": (*_dy_to_dx, _data),
}

_LRN: Signatures = {
    **_lifetime("LRNDescriptor"),
    "miopenSetLRNDescriptor": (_object, _enum, c_uint, c_double, c_double, c_double),
    "miopenLRNForward": (*_x_to_y, c_bool, _data),
    "miopenLRNBackward": (*_dy_to_dx, _data),
}

_ACTIVATION: Signatures = {
    **_lifetime("ActivationDescriptor"),
    "miopenSetActivationDescriptor": (_object, _enum, *_activation_parameters),
    "miopenActivationForward": _x_to_y,
    "miopenActivationBackward": _dy_to_dx,
}

_steps = (_object, _object, c_int)  # handle, network, number of steps
_rnn_forward = (*_steps, *_sequence, *_tensor * 3, *_sequence, *_tensor * 2, *_workspace)
_RNN: Signatures = {
    **_lifetime("RNNDescriptor"),
    "miopenSetRNNDescriptor": (_object, c_int, c_int, *(_enum,) * 6),
    "miopenGetRNNWorkspaceSize": (*_steps, POINTER(_object), _size_out),
    "miopenGetRNNTrainingReserveSize": (*_steps, POINTER(_object), _size_out),
    "miopenRNNForwardInference": _rnn_forward,
    "miopenRNNForwardTraining": (*_rnn_forward, *_workspace),
    "miopenRNNBackwardData": (
        *(*_steps, *_sequence * 2, *_tensor * 5),
        *(*_sequence, *_tensor * 2, *_workspace * 2),
    ),
    "miopenRNNBackwardWeights": (
        *(*_steps, *_sequence, *_tensor, *_sequence),
        *(*_tensor, *_workspace * 2),
    ),
}

_targets = (_ints,) * 3  # labels, label lengths and input lengths, on the host
_CTC: Signatures = {
    **_lifetime("CTCLossDescriptor"),
    "miopenSetCTCLossDescriptor": (_object, _enum, c_int, c_bool),
    "miopenGetCTCLossWorkspaceSize": (*(_object,) * 3, *_targets, _enum, _object, _size_out),
    "miopenCTCLoss": (_object, *_tensor, *_targets, _data, *_tensor, _enum, _object, *_workspace),
}

_SOFTMAX: Signatures = {
    "miopenSoftmaxForward_V2": (_object, _scalar, *_tensor, _scalar, *_tensor, _enum, _enum),
    "miopenSoftmaxBackward_V2": (_object, _scalar, *_tensor * 2, _scalar, *_tensor, _enum, _enum),
}

_REDUCE: Signatures = {
    **_lifetime("ReduceTensorDescriptor"),
    "miopenSetReduceTensorDescriptor": (_object, *(_enum,) * 5),
    "miopenGetReductionWorkspaceSize": (*(_object,) * 4, _size_out),
    "miopenReduceTensor": (_object, _object, *_workspace * 2, *(_scalar, *_tensor) * 2),
}

_norm = (_object, _enum)  # handle, mode
_NORMS: Signatures = {
    "miopenLayerNormForward": (*_norm, *_tensor * 3, c_float, c_int, *_tensor * 3),
    "miopenGetLayerNormBackwardWorkspaceSize": (
        *(*_norm, *(_object,) * 5, c_int),
        *(*(_object,) * 3, _size_out),
    ),
    "miopenLayerNormBackward": (*_norm, *_workspace, *_tensor * 5, c_int, *_tensor * 3),
    "miopenT5LayerNormForward": (*_norm, *_tensor * 2, c_float, *_tensor * 2),
    "miopenGetT5LayerNormBackwardWorkspaceSize": (*_norm, *(_object,) * 6, _size_out),
    "miopenT5LayerNormBackward": (*_norm, *_workspace, *_tensor * 6),
    "miopenGroupNormForward": (*_norm, *_tensor * 3, c_uint64, c_float, *_tensor * 3),
}

SIGNATURES = _BASICS | _CONVOLUTION | _FUSION | _BATCH_NORM | _POOLING | _LRN | _ACTIVATION
SIGNATURES |= _FIND | _RNN | _CTC | _SOFTMAX | _REDUCE | _NORMS
