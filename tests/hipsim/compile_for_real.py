"""Compiles kernels with AMD's own hipRTC, which needs no GPU. test_real_hiprtc.py starts this.

compile_for_real.py LIBHIPRTC KERNELS.json ARCHITECTURE
"""

import json
import sys
from pathlib import Path

from dnnbackend.rocm import hip_python
from dnnbackend.rocm.device import hiprtc_compiler

EM_AMDGPU = 224

library, kernels, architecture = sys.argv[1:]
_, hiprtc = hip_python.bound_to(library)
for source, name in json.loads(Path(kernels).read_text()):
    code = hiprtc_compiler(hiprtc, architecture).compile(source)
    assert (code[:4], code[18]) == (b"\x7fELF", EM_AMDGPU), name
    print(name)
