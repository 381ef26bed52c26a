"""New hardware in miniature: host memory, but work waits in its stream until someone needs it."""

import collections
import contextvars
import ctypes
import itertools

import numpy as np

import dnnbackend as dnn
from dnnbackend.ops.activation import WITH_ANY_ACTIVATION
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import store
from dnnbackend.runtime.tensor import array_at


class QueuedDevice(dnn.Device):
    def __init__(self):
        self.blocks, self.queues, self.events = {}, {}, {}
        self.handles = itertools.count(1)
        super().__init__("queued", 0, "a queue on the host")

    def run(self, stream, until=lambda: False):
        while self.queues.get(stream) and not until():
            # The garbage collector comes here to retire a stream. Python 3.11 crashes if it then
            # sets a variable, as NumPy does, in a context that is in the middle of the same.
            contextvars.Context().run(self.queues[stream].popleft())

    def synchronize(self):
        for stream in list(self.queues):
            self.run(stream)

    def raw_allocate(self, nbytes):
        block = np.empty(nbytes + 256, np.uint8)
        pointer = block.ctypes.data + -block.ctypes.data % 256
        self.blocks[pointer] = block
        return pointer

    def raw_free(self, pointer):
        self.synchronize()
        del self.blocks[pointer]

    def raw_upload(self, pointer, host_address, nbytes, stream):
        data = ctypes.string_at(host_address, nbytes)
        self.queues[stream].append(lambda: ctypes.memmove(pointer, data, nbytes))

    def raw_download(self, host_address, pointer, nbytes, stream):
        self.queues[stream].append(lambda: ctypes.memmove(host_address, pointer, nbytes))

    def raw_stream_create(self):
        self.queues[stream := next(self.handles)] = collections.deque()
        return stream

    def raw_stream_destroy(self, stream):
        del self.queues[stream]

    def raw_stream_synchronize(self, stream):
        self.run(stream)

    def raw_stream_wait(self, stream, event):
        self.queues[stream].append(self.events[event])

    def raw_event_create(self, timing):
        return next(self.handles)

    def raw_event_destroy(self, event):
        self.events.pop(event, None)

    def raw_event_record(self, event, stream):
        reached = []
        self.queues[stream].append(lambda: reached.append(True))
        self.events[event] = lambda: self.run(stream, until=lambda: reached)

    def raw_event_synchronize(self, event):
        self.events[event]()

    def raw_event_seconds(self, start, end):
        return 1.0


DEVICE = QueuedDevice()


class QueuedSupport(dnn.DnnSupport):
    """Computes on a stream of its own, ordered against the call's both ways."""

    name = "queued"
    waits_for_inputs = makes_caller_wait = True

    @classmethod
    def open_device(cls, ordinal):
        return DEVICE

    def activation_runners(self, problem):
        side = DEVICE.create_stream()

        def launch(call):
            tensors = {name: getattr(call, name) for name in problem.operands}
            arrays = {name: array_at(t.pointer, t.spec, None) for name, t in tensors.items()}

            def kernel():
                for name, values in evaluate(problem, arrays).items():
                    store(arrays[name], values)

            if self.waits_for_inputs:
                side.wait(call.stream)
            DEVICE.queues[side.handle].append(kernel)
            if not self.waits_for_inputs:
                side.synchronize()  # as a GPU with nothing to wait for would start at once
            if self.makes_caller_wait:
                call.stream.wait(side)

        yield dnn.Runner("side_stream", launch, handles=WITH_ANY_ACTIVATION, deterministic=True)
