"""Set the simulator up in the folder given, and print the prefix to use as ROCM_PATH."""

import sys
from pathlib import Path

from .build import ensure_prefix
from .system import SetupError

try:
    print(ensure_prefix(Path(sys.argv[1])))
except (SetupError, OSError) as error:
    sys.exit(f"hipsim: {error}")
except KeyboardInterrupt:
    sys.exit(130)
