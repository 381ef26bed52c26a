"""Rules of the architecture that import-linter cannot state."""

import ast
import inspect

import pytest

import dnnbackend as dnn
from dnnbackend import extend
from tests.project.manual import ROOT

GENERAL_PLANNING = sorted((ROOT / "dnnbackend/planning").glob("*.py"))


@pytest.mark.parametrize("path", GENERAL_PLANNING, ids=lambda path: path.name)
def test_planning_names_no_operation_outside_its_lowerings(path):
    operations = extend.operations()
    families = {each.problem.__module__ for each in operations.values()}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert families.isdisjoint(
                [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
            )
        elif isinstance(node, ast.Constant):
            assert node.value not in operations


@pytest.mark.parametrize("name", dnn.DnnSupport.OPERATIONS)
def test_help_is_enough_to_call_a_method(name):
    method = getattr(dnn.DnnSupport, name)
    text = inspect.getdoc(method)
    parameters = list(inspect.signature(method).parameters)[1:]
    assert [each for each in [*parameters, "Returns", "Raises"] if f"{each}:" not in text] == []
