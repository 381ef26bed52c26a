import struct

import numpy
import pytest

import dnnbackend as dnn

pytestmark = pytest.mark.backend("rocm")

SOURCE = """
struct Arguments { float* y; double value; };
extern "C" __global__ void count(Arguments a) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  a.y[at] = a.value + at;
}
"""


def test_a_kernel_gets_its_grid_and_arguments(support):
    device = support.device
    y, launch = device.empty((6,)), device.kernel(SOURCE, "count")
    launch(2, 3, struct.pack("Qd", y.pointer, 0.5), device.default_stream.handle)
    assert (y.numpy() == numpy.arange(6) + 0.5).all()


def test_a_compile_error_comes_with_the_compilers_log(support):
    with pytest.raises(dnn.LibraryError, match=r"hiprtcCompileProgram.*undeclared_name"):
        support.device.kernel(SOURCE.replace("a.value", "undeclared_name"), "count")


def test_running_out_of_memory_leaves_the_device_usable(support):
    with pytest.raises(dnn.OutOfMemoryError) as raised:
        support.device.allocate(2**50)
    assert raised.value.nbytes >= 2**50
    assert support.device.to_device([1.0]).numpy() == 1


def test_it_is_preferred_and_names_its_library(support):
    with dnn.get_backend("auto", config=dnn.Config()) as chosen:
        assert (chosen.name, chosen.device) == ("rocm", support.device)
        assert chosen.version.startswith("MIOpen 3.")
