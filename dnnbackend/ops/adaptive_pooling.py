from dnnbackend.ops.methods import Methods
from dnnbackend.ops.problem import ImageProblem


class AdaptivePoolingProblem(ImageProblem):
    FAMILY = "adaptive_pooling"


class AdaptivePoolingMethods(Methods):
    pass
