"""Threads compile different kernels at the same time, and each kernel once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dnnbackend.gpu.compiler import Compiler


@pytest.mark.backend("rocm", "cuda")
def test_sources_compile_side_by_side_and_once_each(support, monkeypatch):
    names = "left", "right"
    sources = {name: f'extern "C" __global__ void {name}(int) {{}}\n' for name in names}
    compiled, compile_source = [], Compiler.compile
    both_compiling = threading.Barrier(len(names), timeout=30)

    def meet_and_compile(compiler, source):
        compiled.append(source)
        both_compiling.wait()
        return compile_source(compiler, source)

    monkeypatch.setattr(Compiler, "compile", meet_and_compile)
    with ThreadPoolExecutor(3 * len(names)) as pool:
        list(pool.map(lambda name: support.device.kernel(sources[name], name), 3 * names))
    assert sorted(compiled) == sorted(sources.values())
