"""Set the simulator up in the folder given. Print its release, architecture and ROCM_PATH."""

import os
import sys
from pathlib import Path

from .build import ensure_prefix
from .debian import ReleaseGoneError
from .system import SetupError
from .targets import chosen_architecture, chosen_release

try:
    release, architecture = chosen_release(), chosen_architecture()
    print(release.name, architecture, ensure_prefix(Path(sys.argv[1]), release))
except (SetupError, OSError) as error:
    print(f"hipsim: {error}", file=sys.stderr)
    sys.exit(os.EX_UNAVAILABLE if isinstance(error, ReleaseGoneError) else 1)
except KeyboardInterrupt:
    sys.exit(130)
