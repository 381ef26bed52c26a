"""Each ATen operator that a program can run, as calls of a support's methods.

A translation takes a writer, the tensor `y` to write, and then the operator's own arguments. It
writes `y` last, as that may be an input too. Fusion and layouts are left to the program's passes.
"""

from dnnbackend.torch.compiler.translations import (  # noqa: F401, as they fill the table
    arithmetic,
    attention,
    copies,
    norms,
    products,
    reductions,
    resampling,
)
