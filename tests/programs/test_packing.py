"""The public hooks for a backend's fast paths, as another package would use them."""

import ctypes

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.binding import Library, Owned
from dnnbackend.extend import AddressLaunch, Packing, place_of
from dnnbackend.reference import ReferenceSupport

A, B = np.ones((2, 3), "f4"), np.arange(12, dtype="f4").reshape(3, 4)
allocators = []


def multiply(call):
    np.matmul(np.asarray(call.a), np.asarray(call.b).view("f4").reshape(3, 4), np.asarray(call.y))


def pack(source, packed, stream, allocator):
    allocators.append(allocator)
    np.asarray(packed).view("f4")[:] = np.asarray(source).ravel()


def packing(**changes):
    fields = {"operand": "b", "form": "flat", "nbytes": 48, "pack": pack, "launch": multiply}
    return Packing(**fields | changes)


def program(given, **settings):
    class Packs(ReferenceSupport):
        def matmul_runners(self, problem):
            yield dnn.Runner("packs", multiply, packing=lambda: given)

    support = Packs(dnn.Config(**settings))
    return support, support.compile(lambda a: support.matmul(a, B), A)


@pytest.mark.parametrize(("limit", "is_packed"), [(None, True), (100, True), (99, False)])
def test_a_packing_keeps_to_the_scratch_limit(limit, is_packed):
    allocators.clear()
    support, compiled = program(packing(scratch_bytes=100), scratch_limit=limit)
    assert allocators == [support.allocator] * is_packed
    assert (compiled(A).numpy() == A @ B).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: packing(form=[1]), "form must be hashable"),
        (lambda: packing(nbytes=-1), "nbytes must be at least 0"),
        (lambda: packing(pack=None), "pack must be a function"),
        (lambda: dnn.Runner("a", multiply, packing=packing()), "packing must be a function"),
        (lambda: program("b"), "the packing of packs must be of type Packing"),
        (lambda: program(packing(operand="y")), "cannot be of 'y'; choose from a, b"),
        (lambda: place_of("unfuse"), "did you mean 'unfused'"),
        (lambda: AddressLaunch(multiply, None), "problem must be of type Problem"),
        (lambda: Library(ctypes.CDLL(None), {}, "error"), "error must be a function"),
        (lambda: Owned("handle", print, None), "destroy must be a function"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        mistake()
