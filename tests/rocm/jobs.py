"""Runs convolutions in a child process that has its own MIOpen database and tuning store."""

import json
import os
import re
import subprocess
import sys

import attrs

PROGRAM = """
import json, sys
import numpy
import dnnbackend as dnn

support = dnn.get_backend("rocm", config=dnn.Config(**json.loads(sys.argv[1])))
conv, ones = dnn.ConvolutionDescriptor(), lambda *shape: support.device.to_device(
    numpy.ones(shape, "float32"), layout=sys.argv[2]
)
x, w, dy = ones(2, 2, 9, 9), ones(4, 2, 3, 3), ones(2, 4, 7, 7)
calls = [
    ("convolve", 18, x, w, conv),
    ("convolve_backward_data", 4 * 9 * 49 / 81, dy, w, conv, x.shape),
    ("convolve_backward_filter", 2 * 49, x, dy, conv, w.shape),
]
for name, mean, *arguments in calls * 2:
    assert abs(getattr(support, name)(*arguments).numpy().mean() - mean) < 1e-4, name
problems = [support.problem(name, *arguments) for name, _, *arguments in calls]
result = [support.plan(problem).algorithm for problem in problems]
exec(sys.argv[3])
print(json.dumps(result))
"""


@attrs.frozen
class Outcome:
    result: object  # the three algorithms, unless `then` sets another
    log: str

    @property
    def finds(self):
        """How often MIOpen's log shows a Find of either generation."""
        return len(re.findall(r"miopenStatus_t miopenFind(?:Solutions|Convolution\w+)\(", self.log))

    def find_option(self, name):
        return re.findall(rf"miopenFindSolutions\(.*?{name}: +(\w+)", self.log, re.S)

    @property
    def warnings(self):
        return re.findall(r"Warning: (.*)", self.log)


def start(folder, *, then="", layout="channels_first", env=None, prefix=(), **settings):
    """`folder` holds MIOpen's `database` and our `store`."""
    settings = json.dumps({"tuning_dir": str(folder / "store"), **settings})
    variables = {"MIOPEN_USER_DB_PATH": folder / "database", **(env or {})}
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", PROGRAM, settings, layout, then],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(child):
    try:
        output, log = child.communicate(timeout=300)
    finally:
        child.kill()
    assert child.returncode == 0, log[-2000:]
    return Outcome(json.loads(output), log)


def run(folder, **options):
    return finish(start(folder, **options))


def logged(folder, **options):
    return run(folder, env={"MIOPEN_ENABLE_LOGGING": 1, "MIOPEN_LOG_LEVEL": 5}, **options)


def find_database(folder):
    (file,) = (folder / "database").glob("*.ufdb.txt")
    return file
