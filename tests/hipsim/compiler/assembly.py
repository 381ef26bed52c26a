"""Translates the one kind of inline assembly in MIOpen's source kernels.

On a wave of 64 they sum across lanes with a list of `v_add_f32 $0 $0 $0 row_shr:1`, in which each
lane adds another lane's value to its own. Each becomes a call of runtime/builtins.c.
"""

import re
from collections.abc import Iterator

from .errors import CompileError

DECLARATION = "declare float @hipsim_add_from_lane(float, i32, i32, i32, i32)"

_CALL = re.compile(r'  (%\S+) = .* asm [\w ]*"([^"]* row_shr[^"]*)", "[^"]*"\((.*)\)')
_ADD = re.compile(r"v_add_f32(?:_dpp)? \$(\d),? \$\1,? \$\1 (row_.*)")
_CONTROLS = {"row_shr": "0", "row_bcast": "0", "row_mask": "0xf", "bank_mask": "0xf"}


def translate(line: str, names: Iterator[str]) -> list[str] | None:
    """The instructions that replace this one, or None if it is no such sum."""
    if not (call := _CALL.match(line)):
        return None
    result, text, operands = call.groups()
    registers, lines = [operand.split()[-1] for operand in operands.split(",")], []
    for statement in map(str.strip, text.split(r"\0A")):
        if not statement or statement.startswith("s_nop"):
            continue
        if not (add := _ADD.fullmatch(statement)):
            raise CompileError(f"error: the assembly `{statement}` is not simulated")
        register, total = int(add[1]), next(names)
        controls = _CONTROLS | dict(re.findall(r"(row_\w+|bank_mask):(\w+)", add[2]))
        arguments = [f"float {registers[register]}"]
        arguments += [f"i32 {int(number, 0)}" for number in controls.values()]
        lines.append(f"  {total} = call float @hipsim_add_from_lane({', '.join(arguments)})")
        registers[register] = total
    return [*lines, *_returned(result, registers, names)]


def _returned(result: str, registers: list[str], names: Iterator[str]) -> list[str]:
    """Assembly gives one value as it is, and several as a struct."""
    if len(registers) == 1:
        return [f"  {result} = freeze float {registers[0]}"]
    kind, lines, partial = f"{{ {', '.join(['float'] * len(registers))} }}", [], "poison"
    for index, register in enumerate(registers):
        name = next(names)
        lines.append(f"  {name} = insertvalue {kind} {partial}, float {register}, {index}")
        partial = name
    return [*lines, f"  {result} = freeze {kind} {partial}"]
