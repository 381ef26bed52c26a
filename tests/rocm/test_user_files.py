"""MIOpen's own database and kernel cache, when shared, damaged, read-only or locked."""

import contextlib
import fcntl
import os
import sqlite3
import time

import pytest

from tests.rocm import jobs

pytestmark = pytest.mark.backend("rocm")

FIND = {"algorithm_mode": "find"}
# Root may write anywhere, unless it gives that up.
UNPRIVILEGED = () if os.geteuid() else ("setpriv", "--bounding-set=-dac_override")


@pytest.fixture
def database(support, tmp_path):
    """MIOpen's find database with a record of each problem. Our store has none."""
    jobs.run(tmp_path, tuning_dir=str(tmp_path / "first"), **FIND)
    return jobs.find_database(tmp_path)


@pytest.fixture
def kernels(support, tmp_path):
    """A kernel cache that MIOpen has written."""
    jobs.run(tmp_path, env={"MIOPEN_CUSTOM_CACHE_DIR": tmp_path / "kernels"})
    (file,) = (tmp_path / "kernels").glob("*.ukdb")
    return file


def assert_one_warning(job, path):
    (warning,) = job.warnings
    assert str(path) in warning
    assert len(job.log.splitlines()) <= 4, job.log  # two are MIOpen's


def test_several_jobs_share_the_database_and_the_kernel_cache(support, tmp_path):
    env = {"MIOPEN_CUSTOM_CACHE_DIR": tmp_path / "kernels"}
    children = [jobs.start(tmp_path, env=env, **FIND) for _ in range(4)]
    assert [jobs.finish(child).log for child in children] == [""] * 4
    assert len(jobs.find_database(tmp_path).read_text().splitlines()) == 3


def test_a_truncated_record(tmp_path, database):
    os.truncate(database, database.read_text().index(",") + 2)
    assert_one_warning(jobs.run(tmp_path, **FIND), database.parent)


def test_junk_lines_cost_no_sound_record(tmp_path, database):
    database.write_bytes(damaged := b"junk\xff\n" * 1000 + database.read_bytes())
    assert_one_warning(jobs.run(tmp_path), database)
    assert "Find-db regenerating" not in jobs.logged(tmp_path, **FIND).log
    assert database.read_bytes() == damaged


@pytest.mark.parametrize("variable", ["MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR"])
@pytest.mark.parametrize("below", ["", "missing"])
def test_a_read_only_folder(support, tmp_path, variable, below):
    (folder := tmp_path / "read-only").mkdir(mode=0o555)
    (temporary := tmp_path / "temporary").mkdir()
    env = {variable: folder / below, "TMPDIR": temporary}
    assert_one_warning(jobs.run(tmp_path, env=env, prefix=UNPRIVILEGED, **FIND), folder)
    assert not list(temporary.glob("dnnbackend*"))


def test_a_truncated_kernel_cache(tmp_path, kernels):
    os.truncate(kernels, kernels.stat().st_size // 2)
    job = jobs.run(tmp_path, env={"MIOPEN_CUSTOM_CACHE_DIR": kernels.parent})
    assert_one_warning(job, kernels)


def test_a_locked_kernel_cache(tmp_path, kernels):
    with contextlib.closing(sqlite3.connect(kernels)) as holder:
        holder.execute("PRAGMA locking_mode = EXCLUSIVE")
        holder.execute("BEGIN EXCLUSIVE")
        job = jobs.run(tmp_path, env={"MIOPEN_CUSTOM_CACHE_DIR": kernels.parent})
    assert_one_warning(job, kernels)


def test_a_held_lock_is_waited_for_only_once(support, tmp_path, request):
    if request.config.getoption("examples") < 200:
        pytest.skip("MIOpen waits for a minute; run with --examples 200")
    env = {"TMPDIR": tmp_path}
    jobs.run(tmp_path, env=env)
    (lock,) = tmp_path.glob("miopen-lockfiles/*.ufdb.txt.lock")
    with lock.open("r+") as holder:
        fcntl.lockf(holder, fcntl.LOCK_EX)
        start = time.monotonic()
        job = jobs.run(tmp_path, env=env, **FIND)
    assert time.monotonic() - start < 110
    assert_one_warning(job, tmp_path / "database")
