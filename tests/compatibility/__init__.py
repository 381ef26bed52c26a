"""Programs and files from release 0.1.0 (commit 6a7fade) still work.

The release itself wrote everything in `data/`, so do not edit those files to make a test pass.
`make_data.py` says what each one holds. They were made from the repository's root with:

    git worktree add ../release 6a7fade
    PYTHONPATH=../release OPENBLAS_NUM_THREADS=1 python tests/compatibility/make_data.py

The tests need neither that checkout nor git.
"""

from pathlib import Path

DATA = Path(__file__).with_name("data")
