"""Backends with one fault each, for verification to find."""

import attrs
import numpy as np

from dnnbackend.reference import ReferenceSupport


class _Spoiled(ReferenceSupport):
    def offered_runners(self, problem):
        first = next(iter(super().offered_runners(problem)), None)
        if first is None:
            return

        def launch(call):
            self.launch(first.launch, call, np.asarray(getattr(call, problem.output_names[0])))

        yield attrs.evolve(first, name="faulty", launch=launch)


class LastElementWrong(_Spoiled):
    def launch(self, launch, call, result):
        launch(call)
        result.flat[-1] += 1


class WritesNothing(_Spoiled):
    def launch(self, launch, call, result):
        pass


class SamplesShifted(_Spoiled):
    def launch(self, launch, call, result):
        launch(call)
        result[...] = np.roll(result, 1, axis=0)


class Interrupted(ReferenceSupport):
    """Ctrl-C comes when it reaches an LRN."""

    def lrn_runners(self, problem):
        raise KeyboardInterrupt
