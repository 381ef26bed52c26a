"""The release's public names, parameters and defaults are all still there."""

import importlib
import inspect
import json
import pkgutil

import attrs
import numpy as np
import pytest

import dnnbackend as dnn
from tests.compatibility import DATA
from tests.compatibility.signatures import fields_of, incompatibilities, parameters_of
from tests.frameworks import NO_TORCH

RELEASE = json.loads((DATA / "names.json").read_text())

# The snapshot also has helpers that the manual never named. To drop or change one, list it here
# as a failure spells it, such as "dnnbackend.ops.window.interior".
INTERNAL = {
    "dnnbackend.DnnSupport.open_host",
    "dnnbackend.ops.pooling.check_origin",
    "dnnbackend.ops.pooling.remember_origin",
    # In the release, a problem class of one's own needed the private `DnnSupport._run`.
    "dnnbackend.Problem.empty_result",
    "dnnbackend.Problem.independent_axes",
    "dnnbackend.ops.problem.Signature",
    "dnnbackend.ops.problem.signature",
}


@pytest.fixture(scope="module")
def instances():
    """By class, for the attributes that only an instance has."""
    calls = []

    class Spy(dnn.DnnSupport):
        def activation_runners(self, problem):
            yield dnn.Runner("spy", calls.append)

    support = Spy()
    plan = support.plan(support.problem("activate", dnn.TensorSpec((2,), "float32"), "relu"))
    tensor = plan(np.ones(2, np.float32))
    return {
        dnn.DnnSupport: support,
        dnn.Device: support.device,
        dnn.Stream: support.device.default_stream,
        dnn.CachingAllocator: dnn.CachingAllocator(support.device),
        dnn.Plan: plan,
        dnn.Problem: plan.problem,
        dnn.Call: calls[0],
        dnn.Tensor: tensor,
        dnn.DeviceMemory: tensor.memory,
        dnn.DropoutState: dnn.DropoutState(1),
        dnn.OutOfMemoryError: dnn.OutOfMemoryError(1),
        dnn.LibraryError: dnn.LibraryError("function", 1),
    }


def has_attribute(kind, name, instances):
    if hasattr(kind, name):
        return True
    if kind in instances:
        return hasattr(instances[kind], name)
    return any(name in inspect.get_annotations(base) for base in kind.__mro__)


def faults(path, thing, old, instances):
    """Yields a name and a complaint for each change that could break a program."""

    def compare(name, old_text, new_text):
        return ((name, complaint) for complaint in incompatibilities(old_text, new_text))

    if "same_as" in old and thing is not pkgutil.resolve_name(old["same_as"]):
        yield path, f"is no longer {old['same_as']}"
    if "parameters" in old:
        yield from compare(path, old["parameters"], parameters_of(thing))
    if "fields" in old:
        yield from compare(path, old["fields"], fields_of(thing) if attrs.has(thing) else "")
    if not inspect.isclass(thing) or "same_as" in old:
        return
    for base in old.get("bases", ()):
        if base not in INTERNAL and not issubclass(thing, pkgutil.resolve_name(base)):
            yield path, f"no longer derives from {base}"
    for name, value in (pair.split("=") for pair in old.get("values", "").split()):
        if getattr(thing, name, None) != value:
            yield f"{path}.{name}", f"is no longer {value!r}"
    for name in old.get("attributes", "").split():
        if not has_attribute(thing, name, instances):
            yield f"{path}.{name}", "is lost"
    for name, parameters in old.get("methods", {}).items():
        if callable(method := getattr(thing, name, None)):
            yield from compare(f"{path}.{name}", parameters, parameters_of(method))
        else:
            yield f"{path}.{name}", "is lost"
    for name in set(getattr(thing, "__abstractmethods__", ())) - {*old.get("abstract", "").split()}:
        yield f"{path}.{name}", "is abstract, so an older subclass cannot be instantiated"


@pytest.mark.parametrize("name", RELEASE["modules"])
def test_a_module_keeps_its_names_and_signatures(name, instances):
    if name.startswith("dnnbackend.torch"):
        pytest.importorskip("torch", reason=NO_TORCH)
    module, found = importlib.import_module(name), []
    for member, old in RELEASE["modules"][name].items():
        path = f"{name}.{member}"
        if path in INTERNAL:
            continue
        if name in RELEASE["with_all"] and member not in module.__all__:
            found.append((path, "is not in __all__"))
        elif hasattr(module, member):
            found += faults(path, getattr(module, member), old, instances)
        else:
            found.append((path, "is lost"))
    complaints = [f"{path} {complaint}" for path, complaint in found if path not in INTERNAL]
    assert not complaints, "\n".join(complaints)


def test_every_operation_is_still_listed():
    assert set(RELEASE["operations"].split()) <= set(dnn.DnnSupport.OPERATIONS)


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        ("a, /, b, c=1, *, d=2, **options", None),
        ("z, b=0, c=1, d=2, e=3, *more, f=4, **keywords", None),
        ("a, /, b, *, d=2, **options", "lost the parameter c"),
        ("a, /, b, c=1, *, d=2", "lost the parameter **kwargs"),
        ("a, /, b, e=0, c=1, *, d=2, **options", "moved the parameter c"),
        ("a, /, b, *, c=1, d=2, **options", "moved the parameter c"),
        ("a, b, /, c=1, *, d=2, **options", "no longer takes b by keyword"),
        ("a, /, b, c=1, *, d=3, **options", "changed the default of d, which was 2"),
        ("a, /, b, c, *, d=2, **options", "changed the default of c, which was 1"),
        ("a, /, b, c=1, *, d=2, e, **options", "requires the new parameter e"),
    ],
)
def test_the_comparison_accepts_growth_and_nothing_else(new, complaint):
    found = list(incompatibilities("a, /, b, c=1, *, d=2, **options", new))
    assert found == ([complaint] if complaint else [])
