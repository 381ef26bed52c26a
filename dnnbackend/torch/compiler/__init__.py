"""The backend of `torch.compile`. It turns Dynamo's graphs into programs.

screening     which graphs can be compiled at all
recording     a graph's ATen calls for one set of shapes, over views of buffers
rms_norms     and masks: calls that have a quicker form
translations  each ATen operator as calls of a support
staging       which calls go into which program, and which stay in PyTorch
executable    compiles and runs those stages
constants     what the executables for one module share
replaying     one GPU graph for all the stages
variant       an executable, run or replayed
caching       which variant serves a call
"""

from dnnbackend.torch.compiler.backend import compile_graph, register
from dnnbackend.torch.compiler.explaining import Explanation, explain

__all__ = ["Explanation", "compile_graph", "explain"]

register()
