"""Small backends on the host, written as an outside author would."""

import numpy as np

import dnnbackend as dnn
from dnnbackend.reference import ReferenceSupport
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import store


class _Clock:
    """Stands in for `time`, so that tests of timing do not depend on the machine's load."""

    now = 0.0

    def monotonic(self):
        return self.now

    perf_counter = monotonic


CLOCK = _Clock()


def by_formula(problem):
    def launch(call):
        for name, values in evaluate(problem, vars(call)).items():
            store(np.asarray(getattr(call, name)), values)

    return launch


class Narrow(dnn.DnnSupport):
    """Has only the plainest convolution: 2-D, channels-first, unpadded, and not in 16 bits."""

    name = "narrow"

    def convolution_runners(self, problem):
        if problem.x.rank == 4 and problem.dtype.itemsize >= 4:
            yield dnn.Runner("plain", by_formula(problem), handles={"stride", "dilation", "groups"})

    def elementwise_runners(self, problem):
        return ReferenceSupport().elementwise_runners(problem)


class Scripted(dnn.DnnSupport):
    """Offers activation runners as `SCRIPT` says, and notes what becomes of them."""

    name = "scripted"
    SCRIPT = (
        ("slow", 0.02, {"scratch_bytes": 1000}),
        ("fast", 0.001, {"scratch_bytes": 5000}),
        ("steady", 0.008, {"deterministic": True}),
    )

    def __init__(self, config=None, **options):
        super().__init__(config, **options)
        self.prepared, self.launched, self.searched = [], [], []

    def search(self, problem, call, exhaustive):
        np.asarray(call.y)[...] = np.nan
        self.searched.append(exhaustive)

    def activation_runners(self, problem):
        for name, seconds, properties in self.SCRIPT:

            def prepare(name=name, seconds=seconds):
                self.prepared.append(name)
                if seconds is None:
                    raise dnn.UnsupportedError("it does not compile")

                def launch(call):
                    self.launched.append(name)
                    CLOCK.now += seconds
                    by_formula(problem)(call)

                return launch

            yield dnn.Runner(name, prepare=prepare, **properties)


def scripted(*script, **settings):
    backend = type("Scripted", (Scripted,), {"SCRIPT": script}) if script else Scripted
    return backend(dnn.Config(**settings))
