"""PyTorch's, CuPy's and JAX's own tensors, streams and graphs."""

import os
import types

import numpy as np
import pytest

import dnnbackend as dnn
from tests.frameworks import NO_TORCH, run_python
from tests.helpers import put

torch = pytest.importorskip("torch", reason=NO_TORCH)
on_cuda = pytest.mark.backend("cuda")

SLOW = 400_000_000  # cycles: a fifth of a second


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="needs CuPy")


@pytest.fixture
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax", reason="needs JAX")


def stall(handle):
    with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
        torch.cuda._sleep(SLOW)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_pytorch_tensors_come_back_at_the_same_address(support, place, dtype):
    x = torch.randn(2, 3, 4, 5, device=place).to(dtype, memory_format=torch.channels_last)[:, 1:]
    back = torch.from_dlpack(support.device.as_tensor(x))
    assert (back.data_ptr(), back.stride(), back.dtype) == (x.data_ptr(), x.stride(), dtype)
    y = support.activate(x, "relu")
    assert torch.from_dlpack(y).data_ptr() == y.pointer
    assert torch.equal(torch.from_dlpack(y), x.relu())
    with pytest.raises(dnn.InvalidArgumentError, match="detach"):
        support.activate(x.clone().requires_grad_(), "relu")


@on_cuda
def test_cupy_arrays_come_back_at_the_same_address(support, cupy):
    x = cupy.arange(-12, 12, dtype="float32").reshape(2, 3, 4)[:, ::2]
    by_interface = types.SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
    for exporter in x, by_interface:
        ours = support.device.as_tensor(exporter)
        for back in cupy.from_dlpack(ours), cupy.asarray(ours):
            assert (back.data.ptr, back.strides) == (x.data.ptr, x.strides)
        assert (cupy.asarray(support.activate(exporter, "relu")) == x.clip(0)).all()
    host = np.ones(3, "f")
    for change, cause in [({"mask": x}, "mask"), (host.__array_interface__, "not on this")]:
        wrong = types.SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__ | change)
        with pytest.raises(dnn.InvalidArgumentError, match=cause):
            support.activate(wrong, "relu")


@on_cuda
def test_jax_arrays_come_back_at_the_same_address(support, jax):
    for dtype in "float32", "bfloat16":
        x = jax.device_put(np.arange(-12, 12).astype(dtype).reshape(4, 6))
        back = jax.dlpack.from_dlpack(support.device.as_tensor(x))
        assert back.unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
        y = support.activate(x, "relu")
        theirs = jax.dlpack.from_dlpack(y)
        assert (theirs.unsafe_buffer_pointer(), theirs.dtype) == (y.pointer, x.dtype)
        np.testing.assert_array_equal(np.asarray(theirs, "f"), np.asarray(x, "f").clip(0))


@on_cuda
@pytest.mark.parametrize("way", ["pytorch", "cupy", "interface", "unordered"])
def test_a_slow_producer_on_another_stream_is_waited_for(support, cupy, way):
    x, stream = torch.zeros(1024, device="cuda"), torch.cuda.Stream()
    array, ours = (
        cupy.from_dlpack(x),
        support.device.wrap(x.data_ptr(), dnn.TensorSpec([1024], "f")),
    )
    support.transform(ours, scale=2).numpy()
    x.fill_(0)  # a kernel's first use would wait for the device
    stall(stream.cuda_stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
        stall(stream.cuda_stream)
        x.fill_(1)
        interface = types.SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)
        operand = {"pytorch": x, "cupy": array, "interface": interface, "unordered": ours}[way]
        y = support.transform(operand, scale=2)
        assert not stream.query()  # the host did not wait
    # A bare address is not ordered, which shows that the producer is slow enough.
    assert (y.numpy() == (0 if way == "unordered" else 2)).all()
    torch.cuda.synchronize()


@on_cuda
@pytest.mark.parametrize("way", ["out", "dlpack", "interface", "jax"])
def test_a_consumer_waits_for_our_slow_stream(support, cupy, way, request):
    jax = request.getfixturevalue("jax") if way == "jax" else None
    x, y, out = put(support, 1, (1024,)), put(support, 0, (1024,)), torch.zeros(1024, device="cuda")
    support.transform(x, scale=2, out=out)
    out.zero_().clone()
    torch.cuda.synchronize()
    with support.device.create_stream() as ours, torch.cuda.stream(torch.cuda.Stream()):
        stall(ours.handle)
        support.transform(x, scale=2, out=out if way == "out" else y, stream=ours)
        if way == "jax":
            seen = np.asarray(jax.dlpack.from_dlpack(y))
        elif way == "interface":
            seen = cupy.asarray(y).get()
        else:
            seen = (out if way == "out" else torch.from_dlpack(y)).clone().cpu().numpy()
    assert (seen == 2).all()


@on_cuda
def test_streams_pass_through_the_cuda_stream_protocol(support, cupy):
    device, theirs = support.device, cupy.cuda.Stream(non_blocking=True)
    assert device.resolve_stream(theirs) is device.resolve_stream(theirs)
    y = support.activate(put(support, [-1, 2]), "relu", stream=theirs)
    assert (y.memory.writer.handle, y.numpy().tolist()) == (theirs.ptr, [0, 2])
    with device.create_stream() as ours:
        assert cupy.cuda.Stream.from_external(ours).ptr == ours.handle


@on_cuda
def test_a_plan_works_inside_pytorchs_capture(support):
    x, w = torch.randn(2, 8, 9, 9, device="cuda"), torch.randn(8, 8, 3, 3, device="cuda")
    plan = support.plan(support.problem("convolve", x, w, dnn.ConvolutionDescriptor(padding=1)))
    y, side, graph = torch.empty_like(x), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    scratch = support.device.empty((plan.scratch_bytes,), "uint8")
    stream = support.device.wrap_stream(side.cuda_stream, owner=side)
    plan(x, w, y, stream=stream, scratch=scratch)
    with torch.cuda.graph(graph, stream=side):
        with pytest.raises(dnn.CaptureError, match="pass its stream"):
            plan(x, w, y, scratch=scratch)
        plan(x, w, y, stream=stream, scratch=scratch)
    x.normal_()
    graph.replay()
    expected = torch.conv2d(x.double(), w.double(), padding=1).float()
    torch.testing.assert_close(y, expected, rtol=0, atol=1e-4)


@on_cuda
@pytest.mark.parametrize("first", ["import torch", "dnn.get_backend('cuda')"])
def test_one_cudnn_serves_both_whichever_comes_first(support, first):
    program = f"""
import dnnbackend as dnn
{first}
import torch
x, w = torch.ones(1, 4, 5, 5, device="cuda"), torch.ones(4, 4, 3, 3, device="cuda")
y = dnn.get_backend("cuda").convolve(x, w, dnn.ConvolutionDescriptor())
assert torch.equal(torch.from_dlpack(y), torch.conv2d(x, w))
print(len({{line.split()[-1] for line in open("/proc/self/maps") if "libcudnn.so" in line}}))
"""
    assert run_python("-c", program).stdout.strip() == "1"
