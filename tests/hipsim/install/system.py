"""What the simulator needs from the machine."""

import ctypes
import platform
import shutil
import subprocess
from pathlib import Path

CLANG = "clang-19"

_PACKAGE_OF_PROGRAM = {CLANG: CLANG, "ld": "binutils"}
_PACKAGE_OF_LIBRARY = {
    "libbz2.so.1.0": "libbz2-1.0",
    "libsqlite3.so.0": "libsqlite3-0",
    "libstdc++.so.6": "libstdc++6",
    "libzstd.so.1": "libzstd1",
}
_CPU_FEATURES = {"avx2", "bmi2", "f16c", "fma"}


class SetupError(Exception):
    """The simulator cannot be set up. The message says what to do about it."""


def check_machine() -> None:
    """Raise SetupError, naming every missing package at once, unless a build can succeed."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise SetupError("the simulator runs on x86-64 Linux only")
    if lacking := _CPU_FEATURES - set(Path("/proc/cpuinfo").read_text().split()):
        raise SetupError(f"the simulator needs a CPU with {', '.join(sorted(lacking))}")
    missing = [package for name, package in _PACKAGE_OF_PROGRAM.items() if not shutil.which(name)]
    missing += [package for name, package in _PACKAGE_OF_LIBRARY.items() if not _loads(name)]
    if missing:
        raise SetupError(f"system packages are missing. Run: apt-get install {' '.join(missing)}")


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def output_of(
    *command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None
) -> str:
    """Run a command and return what it printed. A failure becomes a SetupError."""
    if not shutil.which(command[0]):
        raise SetupError(f"the set-up needs the program {command[0]}, which is not installed")
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    if result.returncode:
        line = " ".join(map(str, command))
        raise SetupError(f"this command failed: {line}\n{result.stdout}{result.stderr}")
    return result.stdout
