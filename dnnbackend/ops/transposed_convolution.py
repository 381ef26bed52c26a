from dnnbackend.ops.methods import Methods
from dnnbackend.ops.problem import ImageProblem


class TransposedConvolutionProblem(ImageProblem):
    FAMILY = "transposed_convolution"


class TransposedConvolutionMethods(Methods):
    pass
