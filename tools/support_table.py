"""Rewrites one backend's table in docs/support.md, from the plans that the backend makes.

python tools/support_table.py BACKEND
"""

import argparse
import re
from pathlib import Path

import dnnbackend as dnn
from dnnbackend.conformance.anchors import dtypes_of, typical
from dnnbackend.conformance.case import forward_of
from dnnbackend.runtime.dtypes import FLOATS, DType, int8

PAGE = Path(__file__).parents[1] / "docs/support.md"
COLUMNS = (*FLOATS, int8)
OUR_KERNELS = "kernel", "depthwise", "stem", "grouped", "implicit_gemm", "outer_product"


def _cell(support: dnn.DnnSupport, operation: str, dtype: DType) -> str:
    if dtype not in dtypes_of(operation):
        return ""
    problem = typical(operation, dtype).problem
    try:
        if operation == "rnn_backward":
            problem = problem.with_operands({}, origin=support.plan(forward_of(problem)).origin)
        plan = support.plan(problem)
    except dnn.UnsupportedError:
        return "**unsupported**"
    if plan.steps:
        return f"lowered (`{plan.algorithm}`)"
    if support.name == "onednn" and not plan.algorithm.startswith("onednn"):
        return "inherited"
    return "native (ours)" if plan.algorithm.startswith(OUR_KERNELS) else "native"


def section(support: dnn.DnnSupport) -> str:
    rows = [["Operation", *map(str, COLUMNS)], ["---"] * (1 + len(COLUMNS))]
    for name in support.OPERATIONS:
        rows.append([f"`{name}`", *(_cell(support, name, dtype) for dtype in COLUMNS)])
    return f"## {support.name}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend")
    support = dnn.get_backend(parser.parse_args().backend, config=dnn.Config())
    text = f"{section(support)}\nFrom {support.version} on {support.device.name}.\n"
    page, found = re.subn(
        rf"## {support.name}\n.*?\nFrom .*?\n", lambda _: text, PAGE.read_text(), flags=re.S
    )
    PAGE.write_text(page if found else f"{page}\n{text}")


if __name__ == "__main__":
    main()
