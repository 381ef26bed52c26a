"""Writes `data/`. Run it with the release on `PYTHONPATH`, as this package's docstring shows."""

import enum
import importlib
import inspect
import json
import pickle
import pkgutil
import re
import shutil
import sys
import tempfile
from pathlib import Path

import attrs
import torch
from calls import problems
from signatures import fields_of, parameters_of
from torch import nn

import dnnbackend as dnn
from dnnbackend import ops
from dnnbackend.conformance.reproduce import reproducer
from dnnbackend.conformance.suite import conform
from dnnbackend.torch import convert, modules

DATA = Path(__file__).with_name("data")
RELEASE = Path(dnn.__file__).parents[1]
API_PAGE = (RELEASE / "docs/api.md").read_text()
# Most members of these classes are the planner's. Only those that the manual names are public.
ONLY_DOCUMENTED = dnn.Plan, dnn.Problem, dnn.Runner, dnn.Call
# The library makes these objects. Their constructors are internal.
NOT_CONSTRUCTED = dnn.Plan, dnn.Call, dnn.Tensor, dnn.Stream, dnn.Event, dnn.Graph, dnn.DeviceMemory


def documented():
    """Yields each module and name on the API page, with the members that it lists."""
    for section in API_PAGE.split("\n## `")[1:]:
        module = section.partition("`")[0]
        for row in re.findall(r"^\| `.*", section, re.MULTILINE):
            names, _, *members = (re.findall(r"`(\w+)", cell) for cell in row.split("|")[1:-1])
            for name in names:
                yield module, name, members[0] if members else []


def public_names():
    """The documented members of everything public, by module and name."""
    names = {(module, name): members for module, name, members in documented()}
    for module in sorted({module for module, _ in names}):
        for name in getattr(importlib.import_module(module), "__all__", ()):
            names.setdefault((module, name), [])
    names["dnnbackend.conformance.case", "Case"] = []  # reproducers import it
    for found in pkgutil.iter_modules(ops.__path__, "dnnbackend.ops."):
        for name, thing in vars(importlib.import_module(found.name)).items():
            if name[0] != "_" and getattr(thing, "__module__", None) == found.name:
                names[found.name, name] = []
    return names


def own_members(kind, public_bases):
    """The public names that our classes give `kind`, except those that a public base has."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("dnnbackend")]
    names = {name for base in ours for name in vars(base) if name[0] != "_"}
    return {name for name in names if not any(hasattr(base, name) for base in public_bases)}


def describe_class(kind, listed, paths):
    bases = [base for base in kind.__mro__[1:] if base in paths]
    builtins = [base for base in kind.__bases__ if base.__module__ == "builtins"]
    entry = {"bases": [paths[base] for base in bases]}
    entry["bases"] += [f"builtins.{base.__name__}" for base in builtins if base is not object]
    if issubclass(kind, enum.Enum):
        return {**entry, "values": " ".join(f"{each.name}={each.value}" for each in kind)}
    names = set(listed) if kind in ONLY_DOCUMENTED else {*listed, *own_members(kind, bases)}
    if dnn.Problem in bases:  # each family sets these tables for the planner
        names -= {"FAMILY", "SIGNATURES"}
    if kind not in NOT_CONSTRUCTED and any(map(inspect.isfunction, (kind.__init__, kind.__new__))):
        entry["parameters"] = parameters_of(kind)
    if attrs.has(kind):
        entry["fields"] = fields_of(kind)
        names -= attrs.fields_dict(kind).keys()
    if kind is dnn.Runner:  # `steps` is the core's, and the last field
        for key in "parameters", "fields":
            entry[key] = entry[key].removesuffix(", steps=()")
    methods = {name for name in names if inspect.isroutine(getattr(kind, name, None))}
    methods = {name for name in methods if callable(getattr(kind, name))}  # no cached properties
    entry["attributes"] = " ".join(sorted(names - methods))
    entry["methods"] = {name: parameters_of(getattr(kind, name)) for name in sorted(methods)}
    entry["abstract"] = " ".join(sorted(getattr(kind, "__abstractmethods__", ())))
    return entry


def write_names():
    """names.json: the public names with their members and parameters, and the operations."""
    names, things, paths = public_names(), {}, {}
    for module, name in names:
        things[module, name] = thing = getattr(importlib.import_module(module), name)
        if inspect.isclass(thing):
            paths.setdefault(thing, f"{module}.{name}")
    snapshot = {}
    for (module, name), thing in things.items():
        if inspect.isclass(thing) and paths[thing] != f"{module}.{name}":
            entry = {"same_as": paths[thing]}
        elif inspect.isclass(thing):
            entry = describe_class(thing, names[module, name], paths)
            entry = {key: value for key, value in entry.items() if value}
        else:
            entry = {"parameters": parameters_of(thing)} if inspect.isfunction(thing) else {}
        snapshot.setdefault(module, {})[name] = entry
    # Pickled models name these classes.
    snapshot[modules.__name__] = {kind.__name__: {} for kind in modules._CONVERTED.values()}
    document = {
        "operations": " ".join(sorted(dnn.DnnSupport.OPERATIONS)),
        "with_all": [name for name in snapshot if hasattr(sys.modules[name], "__all__")],
        "modules": snapshot,
    }
    (DATA / "names.json").write_text(json.dumps(document, indent=1) + "\n")


def write_reproducers(support):
    """reproducers.txt: for each operation, the suite's small case with the most options."""
    printed = []
    for operation in support.OPERATIONS:
        drawn = []
        conform(support, operation, "float32", announce=drawn.append)
        small = [
            case
            for case in drawn
            if all(0 < spec.size < 1000 for spec in case.problem.operands.values())
        ]
        case = max(small, key=lambda case: len(case.problem.features) + len(case.values))
        printed.append(f"# {operation}\n{reproducer(case, 'reference', dnn.Config())}\n")
    (DATA / "reproducers.txt").write_text("\n".join(printed))


def write_tuning(support):
    """tuning.json: an export of find results. winners.json: what the release plans from it.

    The times are replaced, so that a runner other than the ranking's first is the fastest.
    """
    winners = {}
    with tempfile.TemporaryDirectory() as folder:
        store = dnn.TuningStore(f"{folder}/all")
        for label, problem in problems(support).items():
            finder = support.with_config(tuning_dir=f"{folder}/{label}")
            timed = {result.algorithm: result for result in finder.find(problem)}
            ranked = [runner.name for runner in support.runners(problem) if runner.name in timed]
            if not ranked:  # a lone candidate is not timed
                continue
            order = [*ranked[1:], ranked[0]]
            results = [timed[name]._replace(time=(i + 1) / 1000) for i, name in enumerate(order)]
            record = finder.tuning_store.get(finder._open().planner._key(problem))
            store.put(attrs.evolve(record, results=tuple(results)))
            winners[label] = support.with_config(tuning_dir=store.folder).plan(problem).algorithm
            assert winners[label] == order[0] != ranked[0]
        store.export_to(DATA / "tuning.json")
    export = json.loads((DATA / "tuning.json").read_text())
    lines = ",\n".join(map(json.dumps, export.pop("records")))  # one line for each record
    (DATA / "tuning.json").write_text(f'{json.dumps(export)[:-1]}, "records": [\n{lines}\n]}}\n')
    (DATA / "winners.json").write_text(json.dumps(winners, indent=1) + "\n")


def write_problems(support):
    """problems.pickle: the problems of `calls.py`, with their specs and descriptors."""
    (DATA / "problems.pickle").write_bytes(pickle.dumps(problems(support)))


def write_model():
    """model.pt: a converted model, an input, and PyTorch's own answer before the conversion."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1),
        nn.BatchNorm2d(3),
        nn.MaxPool2d(2),
        nn.LocalResponseNorm(3, alpha=1.0),
        nn.ConvTranspose2d(3, 2, 2, stride=2),
        nn.AvgPool2d(2),
        nn.Flatten(2),
        nn.LSTM(4, 2, batch_first=True),
    )
    x = torch.randn(2, 2, 4, 4)
    with torch.no_grad():
        model(x)  # moves the running statistics off their initial values
        y = model.eval()(x)[0].clone()
    torch.save({"model": convert(model), "x": x, "y": y}, DATA / "model.pt")


if __name__ == "__main__":
    if DATA.is_relative_to(RELEASE):
        raise SystemExit("put a checkout of the release on PYTHONPATH")
    shutil.copy(RELEASE / "examples/fft_plugin/dnnbackend_fft.py", DATA)
    with tempfile.TemporaryDirectory() as empty:
        reference = dnn.get_backend("reference", config=dnn.Config(tuning_dir=empty))
        write_names()
        write_reproducers(reference)
        write_tuning(reference)
        write_problems(reference)
        write_model()
