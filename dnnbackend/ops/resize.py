from dnnbackend.ops.methods import Methods
from dnnbackend.ops.problem import ImageProblem


class ResizeProblem(ImageProblem):
    FAMILY = "resize"


class ResizeMethods(Methods):
    pass
