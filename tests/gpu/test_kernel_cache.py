"""The cache of compiled kernels: first by itself, and then under the GPU backends."""

import errno
import multiprocessing
import os
import pickle
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.atomic import private_path
from dnnbackend.cuda.device import nvrtc_compiler
from dnnbackend.gpu import kernel_cache
from dnnbackend.gpu.compiler import Compiler
from dnnbackend.gpu.kernel_cache import KernelCache
from dnnbackend.rocm.device import hiprtc_compiler

pytestmark = pytest.mark.filterwarnings("error:the kernel cache")
on_gpus = pytest.mark.backend("rocm", "cuda")

ENTRY_BYTES = 1000


@pytest.fixture
def cache(tmp_path):
    return KernelCache(tmp_path / "kernels", 1 << 20)


def is_hit(cache, key):
    """Looks `key` up, and checks the code that comes back."""
    code, compiled = f"{key:>968}".encode(), []
    assert cache.get_or_compile(key, lambda: compiled.append(key) or code) == code
    return not compiled


def entry_of(cache, key):
    (path,) = (p for p in cache.folder.glob("*.kernel") if p.read_bytes().endswith(b" %d" % key))
    return path


def size_of(cache):
    return sum(path.stat().st_size for path in cache.folder.iterdir())


def test_a_key_is_compiled_once_and_stored_privately(cache):
    assert [is_hit(cache, key) for key in (1, 2, 1, 2)] == [False, False, True, True]
    assert is_hit(KernelCache(cache.folder, cache.limit), 1)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache.folder, entry_of(cache, 1))]
    assert modes == [0o700, 0o600]


DAMAGE = {
    "empty": lambda path, other: path.write_bytes(b""),
    "truncated": lambda path, other: os.truncate(path, ENTRY_BYTES - 1),
    "extended": lambda path, other: os.truncate(path, ENTRY_BYTES + 1),
    "huge": lambda path, other: os.truncate(path, 1 << 36),
    "altered": lambda path, other: path.write_bytes(path.read_bytes()[:-1] + b"7"),
    "another key's": lambda path, other: other.replace(path),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
    "a loop": lambda path, other: (path.unlink(), path.symlink_to(path)),
    "no folder": lambda path, other: (path.unlink(), other.unlink(), path.parent.rmdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(cache, damage):
    is_hit(cache, 1), is_hit(cache, 2)
    DAMAGE[damage](entry_of(cache, 1), entry_of(cache, 2))
    assert [is_hit(cache, 1), is_hit(cache, 1)] == [False, True]


@pytest.mark.parametrize("exposure", ["mode", "owner"])
def test_code_that_another_user_could_have_written_is_not_used(cache, exposure):
    is_hit(cache, 1)
    if exposure == "mode":
        entry_of(cache, 1).chmod(0o660)
    elif os.geteuid():
        pytest.skip("only root can give a file away")
    else:
        os.chown(entry_of(cache, 1), 12345, -1)
    with pytest.warns(RuntimeWarning, match="another user can write"):
        assert not is_hit(cache, 1)
    assert is_hit(cache, 1)


@pytest.mark.parametrize(("call", "error"), [("replace", errno.EROFS), ("fsync", errno.ENOSPC)])
def test_a_read_only_or_full_cache_still_serves_and_warns_once(cache, monkeypatch, call, error):
    def fail(*arguments):
        raise OSError(error, os.strerror(error))

    is_hit(cache, 1)
    for name in call, "utime":
        monkeypatch.setattr(os, name, fail)
    with pytest.warns(RuntimeWarning, match=os.strerror(error)) as caught:
        assert [is_hit(cache, key) for key in (1, 2, 2, 1)] == [True, False, False, True]
    assert (len(caught), size_of(cache)) == (1, ENTRY_BYTES)


def test_a_folder_that_cannot_be_made_warns_only_if_it_was_chosen(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    default = kernel_cache.configured(dnn.Config())
    assert default.folder == file / "dnnbackend/kernels"
    assert not is_hit(default, 1)
    with pytest.warns(RuntimeWarning, match="Not a directory"):
        assert not is_hit(kernel_cache.configured(dnn.Config(kernel_cache_dir=file / "k")), 1)


def test_a_user_without_a_home_has_no_cache(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert kernel_cache.configured(dnn.Config()) is None


def test_ctrl_c_in_a_write_leaves_no_file(cache, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        is_hit(cache, 1)
    assert list(cache.folder.iterdir()) == []


def test_eviction_takes_the_least_recently_used_and_only_its_own(cache):
    for key in range(4):
        is_hit(cache, key)
        os.utime(entry_of(cache, key), (key + 1, key + 1))
    left_by_a_crash = private_path(entry_of(cache, 0))
    foreign = [cache.folder / name for name in ("a.kernel", ".a.tmp", f"{'0' * 64}.kernel.old")]
    for path in left_by_a_crash, *foreign:
        path.write_bytes(bytes(5 * ENTRY_BYTES))
        os.utime(path, (0, 0))
    foreign.append(being_written := private_path(entry_of(cache, 0)))
    being_written.write_bytes(bytes(5 * ENTRY_BYTES))
    small = KernelCache(cache.folder, 3 * ENTRY_BYTES + 500)
    assert [is_hit(small, 0), is_hit(small, 4)] == [True, False]
    assert {*cache.folder.iterdir()} == {*foreign, *(entry_of(cache, key) for key in (0, 3, 4))}


def test_the_limit_always_holds_though_few_writes_list_the_folder(tmp_path, monkeypatch):
    cache, listings, scandir = KernelCache(tmp_path, 128 * ENTRY_BYTES), [], os.scandir
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
    for key in range(150):
        is_hit(cache, key)
        assert len(os.listdir(tmp_path)) <= 128
    assert size_of(cache) >= 124 * ENTRY_BYTES
    assert len(listings) == 150 / 5


def test_a_kernel_larger_than_the_limit_is_not_stored(tmp_path):
    with pytest.warns(RuntimeWarning, match="exceeds kernel_cache_bytes"):
        assert not is_hit(KernelCache(tmp_path, ENTRY_BYTES - 1), 1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_and_threads_race_to_fill_and_evict(tmp_path):
    cache = KernelCache(tmp_path, 5 * ENTRY_BYTES)

    def work(seed):
        keys = numpy.random.default_rng(seed).integers(9, size=40).tolist()
        with ThreadPoolExecutor(3) as threads:
            assert any(list(threads.map(lambda key: is_hit(cache, key), keys)))

    forking = multiprocessing.get_context("fork")
    children = [forking.Process(target=work, args=[seed]) for seed in range(6)]
    for step in forking.Process.start, forking.Process.join:
        for child in children:
            step(child)
    assert [child.exitcode for child in children] == [0] * 6
    assert 0 < size_of(cache) <= cache.limit


def test_an_older_pickle_of_the_settings_gets_the_default_cache(monkeypatch):
    config = dnn.Config(deterministic=True)
    old = {key: value for key, value in attrs.asdict(config).items() if "kernel_cache" not in key}
    monkeypatch.setattr(dnn.Config, "__getstate__", lambda self: old)
    assert pickle.loads(pickle.dumps(config)) == config


def test_nvrtcs_code_is_kept_apart_by_architecture_options_and_library(cache):
    pytest.importorskip("cuda.bindings")
    source, first = "__global__ void nothing() {}", nvrtc_compiler("sm_90")
    others = nvrtc_compiler("sm_80"), attrs.evolve(first, options=(*first.options, "-G"))
    codes = [
        cache.get_or_compile((each.identity(), source), lambda each=each: each.compile(source))
        for each in (first, *others)
    ]
    assert len(set(codes)) == 3
    assert cache.get_or_compile((nvrtc_compiler("sm_90").identity(), source), None) == codes[0]
    assert "libnvrtc.so" in repr(first.identity())


@pytest.mark.backend("rocm")
def test_hiprtcs_identity_has_its_library_and_appended_options(support, monkeypatch):
    compiler = hiprtc_compiler(support.device._compiler.binding, "gfx90a")
    before = compiler.identity()
    monkeypatch.setenv("HIPRTC_COMPILE_OPTIONS_APPEND", "-ffast-math")
    assert compiler.identity() != before
    assert "libamdhip64.so" in repr(before)


@on_gpus
def test_each_backend_of_a_device_follows_its_own_settings(support, tmp_path):
    changes = {
        "first": {},
        "second": {},  # by now the process has the code
        "off": {"kernel_cache": False},
        "no room": {"kernel_cache_bytes": 0},
    }
    for name, change in changes.items():
        backend = support.with_config(kernel_cache_dir=tmp_path / name, **change)
        y = backend.activate(backend.device.to_device(numpy.float32([-1, 2])), "relu")
        assert y.numpy().tolist() == [0, 2]
    assert sorted(path.parent.name for path in tmp_path.glob("*/*")) == ["first", "second"]
    assert kernel_cache.active() is None


@on_gpus
def test_the_kernels_of_one_source_share_a_compilation(support, monkeypatch):
    sources, compile_source = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *a: sources.append(a[1]) or compile_source(*a))
    source = "".join(f'extern "C" __global__ void {name}(int) {{}}\n' for name in "ab")
    assert support.device.compile(source, "a") != support.device.compile(source, "b")
    assert sources == [source]


COUNTS_COMPILATIONS = """
import numpy, dnnbackend as dnn
from dnnbackend.gpu.compiler import Compiler

sources, outputs = [], Compiler.outputs
Compiler.outputs = lambda *arguments: sources.append(arguments[1]) or outputs(*arguments)
support = dnn.get_backend()
y = support.activate(support.device.to_device(numpy.float32([-1, 2])), "relu")
print(len(sources), y.numpy().tolist())
"""


@on_gpus
def test_a_later_process_compiles_only_what_is_damaged(support, tmp_path):
    def run():
        variables = {"DNNBACKEND_BACKEND": support.name, "DNNBACKEND_KERNEL_CACHE_DIR": tmp_path}
        command = sys.executable, "-c", COUNTS_COMPILATIONS
        return subprocess.check_output(command, env=os.environ | variables, text=True).strip()

    assert run() == "1 [0.0, 2.0]"
    (entry,) = tmp_path.iterdir()
    os.truncate(entry, entry.stat().st_size // 2)
    assert [run(), run()] == ["1 [0.0, 2.0]", "0 [0.0, 2.0]"]
