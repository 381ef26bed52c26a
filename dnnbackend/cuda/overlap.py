"""Programmatic dependent launch: from Hopper on, a kernel may start while earlier ones still run.

Such a kernel must wait for them before it uses global memory, and must not end without waiting, or
the next one could pass them too. `adapted` puts the wait into a source, and `CheckingCompiler`
proves from the PTX that it is early enough. Other libraries' kernels need nothing: the wait lasts
until they end, and they start early only if they wait likewise.

The next kernel starts once every block has ended, or has let it start. Only a block that is about
to end should do that: the next one's blocks crowd onto whichever multiprocessors have room then.
"""

import logging
import re

import attrs

from dnnbackend.gpu.compiler import Compiler

log = logging.getLogger("dnnbackend")

_WAIT = "WAIT_FOR_EARLIER_KERNELS();"
_MACROS = """\
#define WAIT_FOR_EARLIER_KERNELS() asm volatile("griddepcontrol.wait;" ::: "memory")
#define LET_NEXT_KERNEL_START() asm volatile("griddepcontrol.launch_dependents;")
"""
_HEAD = re.compile(r"^(KERNEL\b[^{;]*\{)", re.MULTILINE)
# The assembler takes such a load's data to be constant, and so may move it above the wait.
_READ_ONLY_LOAD = re.compile(r"__restrict|__ldg|\.nc\b")

_PTX_WAIT_OR_JUMP = re.compile(r"^\s*(?:griddepcontrol\.wait|bra\b.*);", re.MULTILINE)
_PTX_BRANCH = re.compile(r"\bbra(?:\.uni)?\s+([\w$]+)")
_PTX_LEAVES = re.compile(r"(?<![\w.$%])(?:ret|exit|call|brx)\b")
_PTX_ACCESS = re.compile(r"(?<![\w.$%])(?:ldu?|st|atom|red|cp|tensormap|multimem|discard)\.[\w.:]+")
_PTX_OWN_SPACE = re.compile(r"\.(?:param|shared|local|const|commit_group)\b")


def adapted(source: str, name: str) -> str | None:
    """The source with a wait in each kernel, or None if the kernel `name` cannot start early."""
    before, *pieces = _HEAD.split(source)
    heads, bodies = pieces[::2], pieces[1::2]
    is_found = any(re.search(rf"\s{re.escape(name)}\(", head) for head in heads)
    if not is_found or _READ_ONLY_LOAD.search(source):
        return None
    kernels = [
        head + ("" if _WAIT in before + body else _WAIT) + body
        for head, body in zip(heads, bodies, strict=True)
    ]
    return "".join([_MACROS, before, *kernels])


def _is_harmless(code: str) -> bool:
    """Whether some PTX neither uses global memory nor leaves the kernel."""
    accesses = [each for each in _PTX_ACCESS.findall(code) if ".prefetch." not in each]
    are_own = all(_PTX_OWN_SPACE.search(each) and ".global" not in each for each in accesses)
    return are_own and not _PTX_LEAVES.search(code)


def _waits_in_time(entry: str) -> bool:
    """Follows every path through a kernel's PTX, as far as the wait."""
    starts = [0]
    for start in starts:  # the list grows as branches are found
        end = _PTX_WAIT_OR_JUMP.search(entry, start)
        if end is None or not _is_harmless(code := entry[start : end.end()]):
            return False
        for label in _PTX_BRANCH.findall(code):
            targets = (each.end() for each in re.finditer(f"{re.escape(label)}:", entry))
            starts += [target for target in targets if target not in starts]
    return True


@attrs.frozen(kw_only=True)
class CheckingCompiler(Compiler):
    """NVRTC. Where an `adapted` kernel may wait too late, it waits at its first line instead."""

    def compile(self, source: str) -> bytes:
        if not source.startswith(_MACROS):
            return super().compile(source)
        code, ptx = self.outputs(source, self.product, "PTX")
        entries = re.sub(r"//.*", "", ptx.decode()).split(".entry ")[1:]
        late = [entry.partition("(")[0] for entry in entries if not _waits_in_time(entry)]
        if not late:
            return code
        log.info("the set-up of the kernel %s cannot overlap earlier kernels", late[0])
        return super().compile(_HEAD.sub(rf"\1{_WAIT}", source))
