"""Makes a bare library name resolve to a library of our choice.

Before version 10, hip-python opens "libamdhip64.so" and "libhiprtc.so" by those names, and cannot
be given a path. The system loader may not know them, or may find them in another ROCm. But it first
looks among the loaded libraries, so we load an empty one that has the name and depends on the
library we want.
"""

import ctypes
import os
import struct

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_SONAME = 0, 1, 5, 6, 14
_READ_WRITE, _SHARED_OBJECT, _X86_64, _PAGE = 6, 3, 62, 4096
_HEADER, _SEGMENT, _ENTRY = map(struct.Struct, ["<16sHHIQQQI3H6x", "<II6Q", "<qQ"])
_NULL_SYMBOL = bytes(24)


def _empty_library(name: bytes, dependency: bytes) -> bytes:
    """An ELF file: its header, three segments, five dynamic entries, one symbol and two names."""
    entries_at = _HEADER.size + 3 * _SEGMENT.size
    symbols_at = entries_at + 5 * _ENTRY.size
    entries = {
        _DT_SONAME: 1,
        _DT_NEEDED: len(name) + 2,
        _DT_SYMTAB: symbols_at,
        _DT_STRTAB: symbols_at + len(_NULL_SYMBOL),
        _DT_NULL: 0,
    }
    tables = _NULL_SYMBOL + b"\0%s\0%s\0" % (name, dependency)
    segments = [
        (_PT_LOAD, 0, symbols_at + len(tables), _PAGE),
        (_PT_DYNAMIC, entries_at, symbols_at - entries_at, 8),
        (_PT_GNU_STACK, 0, 0, 16),  # without it, the loader would make the stack executable
    ]
    identity = b"\x7fELF\2\1\1", _SHARED_OBJECT, _X86_64, 1
    parts = [_HEADER.pack(*identity, 0, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 3)]
    for kind, at, size, alignment in segments:
        parts.append(_SEGMENT.pack(kind, _READ_WRITE, at, at, at, size, size, alignment))
    return b"".join([*parts, *(_ENTRY.pack(*entry) for entry in entries.items()), tables])


def alias(name: str, target: str) -> ctypes.CDLL:
    """Makes `name` resolve to `target`, unless a loaded library has that name, and opens it."""
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        # Never close it: the loader would mistake a later file with the same number for this one.
        descriptor = os.memfd_create(name)
        os.write(descriptor, _empty_library(os.fsencode(name), os.fsencode(target)))
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
