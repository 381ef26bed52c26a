"""A plug-in as the release allowed one: its own address space, every hook, and every `Feature`."""

import bisect
import ctypes
import itertools

import numpy as np

import dnnbackend as dnn
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import store
from tests.compatibility.calls import HOOKS


class ReleasedDevice(dnn.Device):
    """Has only the hooks that were abstract. Its addresses are not the host's."""

    def __init__(self):
        self.blocks, self.top, self.handles = {}, 1 << 60, itertools.count(1)
        super().__init__("released", 0, "Released NPU")

    def raw_allocate(self, nbytes):
        pointer, self.top = self.top, self.top + (nbytes // 256 + 2) * 256
        self.blocks[pointer] = np.empty(nbytes, np.uint8)
        return pointer

    def raw_free(self, pointer):
        del self.blocks[pointer]

    def _find(self, pointer):
        starts = list(self.blocks)
        start = starts[bisect.bisect(starts, pointer) - 1]
        return self.blocks[start], pointer - start

    def raw_upload(self, pointer, host_address, nbytes, stream):
        block, offset = self._find(pointer)
        ctypes.memmove(block.ctypes.data + offset, host_address, nbytes)

    def raw_download(self, host_address, pointer, nbytes, stream):
        block, offset = self._find(pointer)
        ctypes.memmove(host_address, block.ctypes.data + offset, nbytes)

    def _new_handle(self, *arguments):
        return next(self.handles)

    def _nothing(self, *arguments):
        return 0

    raw_stream_create = raw_event_create = _new_handle
    synchronize = raw_stream_destroy = raw_stream_synchronize = raw_stream_wait = _nothing
    raw_event_destroy = raw_event_record = raw_event_synchronize = raw_event_seconds = _nothing

    def view(self, tensor):
        strides = [step * tensor.dtype.itemsize for step in tensor.strides]
        return np.ndarray(tensor.shape, tensor.dtype, *self._find(tensor.pointer), strides)


class Released(dnn.DnnSupport):
    """Computes by the formulas. Its hooks saw the problems `asked`; its runners got `handed`."""

    name = "released"
    _device = ReleasedDevice()

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.asked, self.handed = [], []

    @classmethod
    def open_device(cls, ordinal):
        return cls._device

    def _hook(self, problem):
        def launch(call):
            views = {name: self.device.view(getattr(call, name)) for name in problem.operands}
            for name, values in evaluate(problem, vars(call) | views).items():
                store(views[name], values)

        def prepare():
            self.handed.append(problem)
            return launch

        self.asked.append(problem)
        yield dnn.Runner("mine", prepare=prepare, handles=set(dnn.Feature), deterministic=True)


for hook in HOOKS:
    setattr(Released, hook, Released._hook)
