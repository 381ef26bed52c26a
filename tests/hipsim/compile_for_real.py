"""Compiles kernels with AMD's own hipRTC, which needs no GPU. test_real_hiprtc.py starts this.

    compile_for_real.py LIBHIPRTC KERNELS.json ARCHITECTURE FIRST STEP

Over half of a compilation goes on hipRTC's header and libraries, so most sources share one. But a
batch would hide a clash with a name of hipRTC's, so every STEPth source from FIRST goes alone.
"""

import json
import re
import sys
from pathlib import Path

from dnnbackend.errors import LibraryError
from dnnbackend.rocm import hip_python
from dnnbackend.rocm.device import hiprtc_compiler

EM_AMDGPU = 224


def isolated(number, source):
    """The source in a namespace of its own, with its macros undefined after it."""
    macros = set(re.findall(r"^\s*#\s*define (\w+)", source, re.MULTILINE))
    lines = f"namespace source_{number} {{", source.replace('extern "C" ', ""), "}"
    return "\n".join([*lines, *(f"#undef {macro}" for macro in macros), ""])


def check(source, *names):
    code = compiler.compile(source)
    assert (code[:4], code[18]) == (b"\x7fELF", EM_AMDGPU), names
    print(*(name for name in names if name.encode() in code))


library, path, architecture, first, step = sys.argv[1:]
compiler = hiprtc_compiler(hip_python.bound_to(library)[1], architecture)
batch = json.loads(Path(path).read_text())
share = slice(int(first), None, int(step))
alone = batch[share]
del batch[share]
try:
    sources, names = zip(*batch, strict=True)
    check("".join(isolated(*each) for each in enumerate(sources)), *names)
except LibraryError:  # only a source's own compilation says whether it is at fault
    alone += batch
for source, name in alone:
    check(source, name)
