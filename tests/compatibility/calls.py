"""Calls of every family of the release. This module runs on the release too."""

import dnnbackend as dnn

_FAMILIES = """convolution fused_convolution bias_gradient ctc matmul batch_norm rnn pooling lrn
    activation elementwise transform fill composite"""
HOOKS = [f"{family}_runners" for family in _FAMILIES.split()]


def problems(support, dtype="float32"):
    """Problems by label. The data files hold these, so the calls must stay as they are."""

    def spec(*shape, dtype=dtype, layout="channels_first"):
        return dnn.TensorSpec.packed(shape, dtype, layout)

    x, w, pooled = spec(2, 4, 8, 8), spec(4, 4, 3, 3), spec(2, 4, 4, 4)
    last = spec(*x.shape, layout="channels_last")
    vector = spec(4, dtype="float32")
    conv, norm = dnn.ConvolutionDescriptor(padding=1), dnn.BatchNorm(*[vector] * 4)
    every_option = dnn.ConvolutionDescriptor(((2, 0), (0, 1)), (2, 1), 2, 2, flip_filter=True)
    pooling, lrn = dnn.PoolingDescriptor("max", 2), dnn.LrnDescriptor(3)
    lstm = dnn.RnnDescriptor("lstm", 4, 2)
    sequence = spec(3, 2, 4), spec(lstm.parameter_count), lstm
    state = support.problem
    return {
        "convolve": state("convolve", x, w, conv),
        "convolve-options": state("convolve", last, spec(4, 2, 3, 2), every_option),
        "convolve_backward_data": state("convolve_backward_data", x, w, conv, x.shape),
        "convolve_backward_filter": state(
            "convolve_backward_filter", x, x, conv, w.shape, accumulate=True
        ),
        "convolve_backward_bias": state("convolve_backward_bias", x),
        "fused_convolve": state(
            "fused_convolve", x, w, conv, bias=spec(4), conv_scale=2, activation="elu"
        ),
        "separable_convolve": state(
            "separable_convolve", x, spec(4, 1, 3, 3), spec(4, 4, 1, 1), conv
        ),
        "convolve_quantized": state(
            "convolve_quantized", x, spec(*w.shape, dtype="int8"), vector, conv
        ),
        "batch_norm_inference": state("batch_norm_inference", x, norm),
        "batch_norm_training": state("batch_norm_training", x, norm),
        "batch_norm_backward": state("batch_norm_backward", x, x, norm, vector, vector),
        "pool": state("pool", x, pooling),
        "pool-average": state("pool", last, dnn.PoolingDescriptor("average", 3, 2, 1, True)),
        "pool_training": state("pool_training", x, pooling),
        "pool_backward": state("pool_backward", x, pooled, pooled, pooling),
        "lrn": state("lrn", x, lrn),
        "lrn_backward": state("lrn_backward", x, x, x, lrn),
        "rnn_forward": state("rnn_forward", *sequence),
        "rnn_forward-training": state("rnn_forward", *sequence, training=True),
        "ctc_loss": state("ctc_loss", spec(8, 2, 5)),
        "activate": state("activate", x, "relu"),
        "activate-in_place": state("activate", x, "tanh", in_place=True),
        "activate_backward": state("activate_backward", x, x, x, "relu"),
        "bias_add": state("bias_add", x, spec(4)),
        "elementwise": state("elementwise", "add", x, x),
        "transform": state("transform", x, layout="channels_last"),
        "matmul": state("matmul", spec(3, 4), spec(4, 5)),
        "matmul-batched": state("matmul", spec(2, 3, 4), spec(4, 5)),
        "matmul_quantized": state("matmul_quantized", spec(3, 4), spec(4, 4, dtype="int8"), vector),
        "concatenate": state("concatenate", [x, x]),
        "pad": state("pad", x, 1),
        "slice": state("slice", x, 1),
    }
