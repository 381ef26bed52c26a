"""A kernel that starts early waits before it uses global memory, whatever its source says."""

import logging

import numpy as np
import pytest

from dnnbackend.cuda import overlap
from dnnbackend.cuda.device import nvrtc_compiler
from tests.helpers import get, put

WAIT = "WAIT_FOR_EARLIER_KERNELS();"
STORE = "y[threadIdx.x] += n;"
IN_TIME = {
    "no stated wait": STORE,
    "set-up in shared memory": f"s[threadIdx.x] = n; __syncthreads(); {WAIT} *y = s[n];",
    "an unlikely branch": f"if (__builtin_expect(n, 0)) s[n] = clock() % n; {WAIT} *y = s[1];",
    "a prefetch": f'asm volatile("cp.async.bulk.prefetch.L2.global [%0], 16;" :: "l"(y)); {WAIT}',
}
LATE = {
    "a load": f"const int old = *y; {WAIT} y[1] = old;",
    "an unlikely store": f"if (__builtin_expect(n, 0)) y[n] = clock() % n; {WAIT} {STORE}",
    "a store": f"*y = 0; {WAIT} {STORE}",
    "an atomic": f"atomicAdd(y, 1); {WAIT}",
    "a return": f"if (n) return; {WAIT} {STORE}",
    "a branch around it": f"if (n) {WAIT} {STORE}",
    "a loop that may not run": f"for (int i = 0; i < n; ++i) {{ {WAIT} {STORE} }}",
    "only a comment": f"/* {WAIT} */ {STORE}",
}


def source_with(body):
    head = '#define KERNEL extern "C" __global__ void\nKERNEL add(int* y, int n) {'
    return f"{head} __shared__ int s[32]; {body} }}\n"


@pytest.mark.parametrize("case", [*IN_TIME, *LATE])
def test_a_wait_that_may_come_too_late_moves_to_the_first_line(case, caplog):
    pytest.importorskip("cuda.bindings")
    compiler, body = nvrtc_compiler("sm_90"), (IN_TIME | LATE)[case]
    with caplog.at_level(logging.INFO, "dnnbackend"):
        code = compiler.compile(overlap.adapted(source_with(body), "add"))
    assert ("the kernel add cannot overlap" in caplog.text) == (case in LATE)
    if case in LATE:
        assert code == compiler.compile(overlap.adapted(source_with(WAIT + body), "add"))


def test_a_kernel_that_cannot_be_made_to_wait_does_not_start_early():
    assert overlap.adapted(source_with("*y = __ldg(y + 1);"), "add") is None
    plain = 'extern "C" __global__ void other(int* y) { *y = 0; }\n'
    assert overlap.adapted(source_with(STORE) + plain, "other") is None


@pytest.mark.backend("cuda")
@pytest.mark.parametrize("size", [8, 1024])
def test_a_chain_of_kernels_keeps_its_order_among_a_librarys(support, size):
    zeros, shift = put(support, 0, (size, size)), put(support, np.roll(np.eye(size), 1, 0))
    x, y = put(support, 0, zeros.shape), put(support, 0, zeros.shape)

    def chain():
        for _ in range(20):
            support.elementwise("add", x, 1, out=y)
            support.elementwise("add", zeros, zeros, out=x)  # it needs nothing from the last
            support.elementwise("add", y.permute((1, 0)), x, out=x)
            support.matmul(x, shift, out=y)
            support.elementwise("add", y, 1, out=x)

    chain()
    with support.device.capture() as graph:
        chain()
    graph.replay()
    assert set(get(x).ravel()) == {80}
