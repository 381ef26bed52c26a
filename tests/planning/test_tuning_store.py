"""Find results that outlast a process, on disks that cannot be trusted."""

import contextlib
import errno
import json
import multiprocessing.connection
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnbackend as dnn
from dnnbackend.atomic import private_path
from dnnbackend.planning.tuning_record import digest, tuning_key
from tests.backends import Scripted, scripted
from tests.helpers import get, spec

DATA = Path(__file__).parents[1] / "data"

pytestmark = [pytest.mark.usefixtures("scripted_time"), pytest.mark.filterwarnings("error")]


def chosen(support, size=2):
    assert_array_equal(get(support.activate(-np.ones(size), "abs")), 1)
    return support.launched[-1]


@pytest.fixture
def record(tmp_path):
    """The file of a record whose winner is "fast"."""
    chosen(scripted(algorithm_mode="find", tuning_dir=tmp_path / "store"))
    [path] = (tmp_path / "store").iterdir()
    return path


@pytest.mark.parametrize("mode", ["immediate", "find"])
def test_a_stored_result_spares_all_timing(record, mode):
    support = scripted(algorithm_mode=mode, tuning_dir=record.parent)
    chosen(support)
    assert (support.prepared, support.launched, support.searched) == (["fast"], ["fast"], [])
    assert "tuning store" in support.plan(support.problem("activate", np.ones(2), "abs")).explain()


def test_a_stored_algorithm_that_is_gone_is_ignored(record):
    slow, _, steady = Scripted.SCRIPT
    assert chosen(scripted(slow, steady, tuning_dir=record.parent)) == "steady"
    assert chosen(scripted(("renamed", 1, {}), tuning_dir=record.parent)) == "renamed"


def test_only_find_mode_minds_a_new_candidate(record):
    script = ("new", 0.0005, {}), *Scripted.SCRIPT
    assert chosen(scripted(*script, tuning_dir=record.parent)) == "fast"
    assert chosen(scripted(*script, tuning_dir=record.parent, algorithm_mode="find")) == "new"
    assert chosen(scripted(tuning_dir=record.parent)) == "fast"


def test_an_exhaustive_search_replaces_a_quick_one_but_not_the_reverse(record):
    searches = []
    for exhaustive in True, True, False:
        support = scripted(
            algorithm_mode="find", exhaustive_search=exhaustive, tuning_dir=record.parent
        )
        chosen(support)
        searches += support.searched
    assert searches == [True]


@pytest.mark.parametrize("other", ["version", "name"])
def test_a_record_is_for_one_library_and_device(record, monkeypatch, reference, other):
    monkeypatch.setattr(
        *{"version": (Scripted, "version"), "name": (reference.device, "name")}[other], "other"
    )
    assert chosen(scripted(tuning_dir=record.parent)) == "slow"


def edited(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:50]),
    "empty": lambda path: path.write_bytes(b""),
    "binary": lambda path: path.write_bytes(bytes(range(256))),
    "junk line": lambda path: path.write_text(path.read_text() + "junk\n"),
    "foreign": lambda path: path.write_text("[1, 2]"),
    "deeply nested": lambda path: path.write_text("[" * 100_000),
    "huge": lambda path: os.truncate(path, 1 << 32),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "store is a file": lambda path: (shutil.rmtree(path.parent), path.parent.touch()),
    "deep key": edited(key=json.loads('{"a":' * 400 + "1" + "}" * 400)),
    "huge time": edited(results=[{"algorithm": "fast", "time": 10**400, "scratch_bytes": 0}]),
    "another problem's": edited(key={}),
    "wrong types": edited(results=[{"algorithm": ["fast"], "time": 1, "scratch_bytes": 0}]),
    "no time": edited(results=[{"algorithm": "fast", "time": float("nan"), "scratch_bytes": 0}]),
    "newer": edited(version=2),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("mode", "winner"), [("immediate", "slow"), ("find", "fast")])
def test_a_bad_store_gives_one_warning_and_the_right_result(record, damage, mode, winner):
    DAMAGE[damage](record)
    support = scripted(algorithm_mode=mode, tuning_dir=record.parent)
    with pytest.warns(dnn.TuningStoreWarning) as caught:
        winners = {
            chosen(each, size) for each in (support, support.with_config()) for size in (2, 3)
        }
    assert winners == {winner}
    assert [str(record) in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(("damage", "replaced"), [("truncated", True), ("newer", False)])
def test_tuning_repairs_a_damaged_record_and_keeps_a_newer_one(record, damage, replaced):
    DAMAGE[damage](record)
    before = record.read_bytes()
    support = scripted(algorithm_mode="find", tuning_dir=record.parent)
    with pytest.warns(dnn.TuningStoreWarning):
        chosen(support)
    assert (record.read_bytes() != before) == replaced
    assert len(support.tuning_store.records()) == 1


@pytest.mark.parametrize(
    ("function", "code"),
    [("fsync", errno.ENOSPC), ("replace", errno.EROFS), ("mkdir", errno.EACCES)],
)
def test_a_full_or_read_only_store_is_still_read(record, monkeypatch, function, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, function, refuse)
    if function == "mkdir":
        monkeypatch.setattr(Path, "is_dir", lambda path: False)
    support = scripted(algorithm_mode="find", tuning_dir=record.parent)
    with pytest.warns(
        dnn.TuningStoreWarning, match=f"{record.parent}.*{os.strerror(code)}"
    ) as caught:
        winners = [
            chosen(each, size) for each in (support, support.with_config()) for size in (2, 3, 4)
        ]
    assert (winners, len(caught), len(support.searched)) == (["fast"] * 6, 1, 2)
    assert list(record.parent.iterdir()) == [record]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_export_and_import(record, tmp_path, encoding):
    export, there = tmp_path / "tuned.json", tmp_path / "there"
    assert dnn.TuningStore(record.parent).export_to(export) == 1
    export.write_text(export.read_text(), encoding, newline="\r\n")
    assert dnn.TuningStore(there).import_from(export) == 1
    assert (there / record.name).read_bytes() == record.read_bytes()
    assert chosen(scripted(tuning_dir=there)) == "fast"


@pytest.mark.parametrize("damage", ["truncated", "foreign", "newer", "a folder", "one bad record"])
def test_a_bad_export_changes_nothing(record, tmp_path, damage):
    export, store = tmp_path / "tuned.json", dnn.TuningStore(tmp_path / "there")
    dnn.TuningStore(record.parent).export_to(export)
    DAMAGE.get(damage, edited(records=[json.loads(record.read_text()), {}]))(export)
    with pytest.raises(dnn.InvalidArgumentError, match=f"cannot import {export}"):
        store.import_from(export)
    assert not store.folder.exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"candidates": ["x" * 2**20]}, "the limit is 1,048,576"),
        ({"key": json.loads('{"a":' * 400 + "1" + "}" * 400)}, "nested more than 32 deep"),
        ({"cut_short_at": 10**400}, "needs a valid float"),
    ],
)
def test_a_record_that_could_not_be_read_back_is_not_imported(record, tmp_path, changes, cause):
    export, store, good = (
        tmp_path / "e.json",
        dnn.TuningStore(tmp_path / "there"),
        record.read_text(),
    )
    dnn.TuningStore(record.parent).export_to(export)
    edited(records=[json.loads(good), json.loads(good) | changes])(export)
    with pytest.raises(dnn.InvalidArgumentError, match=f"record 2: .*{cause}"):
        store.import_from(export)
    assert not store.folder.exists()


def test_an_import_counts_a_problem_once(record, tmp_path):
    dnn.TuningStore(record.parent).export_to(export := tmp_path / "tuned.json")
    edited(records=[json.loads(record.read_text())] * 2)(export)
    assert dnn.TuningStore(tmp_path / "there").import_from(export) == 1


def test_an_export_changes_only_a_files_contents(record, tmp_path, monkeypatch):
    real, link, modes, fsync = tmp_path / "real.json", tmp_path / "link.json", [], os.fsync
    real.touch(0o600)
    link.symlink_to(real.name)
    monkeypatch.setattr(
        os, "fsync", lambda file: (modes.append(os.fstat(file).st_mode), fsync(file))
    )
    dnn.TuningStore(record.parent).export_to(link)
    assert link.is_symlink()
    assert len(json.loads(real.read_text())["records"]) == 1
    assert [mode & 0o777 for mode in (*modes, real.stat().st_mode)] == [0o600, 0o600]


def test_clear_deletes_only_records_and_leftovers(record):
    (notes := record.with_name("notes.json")).touch()
    private_path(record).touch()  # as a killed writer leaves it
    dnn.TuningStore(record.parent).clear()
    assert list(record.parent.iterdir()) == [notes]


def test_a_replaced_record_is_readable_again(record):
    [stored], mode = (store := dnn.TuningStore(record.parent)).records(), record.stat().st_mode
    record.chmod(0o400)
    store.put(stored)
    assert record.stat().st_mode == mode


def test_format_version_1_still_opens(tmp_path):
    """This file is as version 1 wrote it. It must never be edited."""
    assert dnn.TuningStore(tmp_path).import_from(DATA / "tuning-export-v1.json") == 1
    assert chosen(scripted(tuning_dir=tmp_path)) == "fast"


def test_keys_are_distinct_and_do_not_drift(reference):
    """A changed digest orphans every record that users have."""
    x, w, conv = spec(2, 4, 6, 6), spec(4, 4, 3, 3), dnn.ConvolutionDescriptor(1)
    rnn, norm = dnn.RnnDescriptor("lstm", 4, 2), dnn.BatchNorm(*[spec(4)] * 4)
    sequence = spec(3, 2, 4), spec(rnn.parameter_count), rnn
    problems = [
        reference.problem("convolve", x, w, conv),
        reference.problem("convolve", spec(*x.shape, layout="channels_last"), w, conv),
        reference.problem("convolve_backward_data", x, w, conv, x.shape),
        reference.problem("fused_convolve", x, w, conv, conv_scale=2, activation="elu"),
        reference.problem("batch_norm_training", x, norm),
        reference.problem("pool", x, dnn.PoolingDescriptor("max", 2)),
        reference.problem("lrn", x, dnn.LrnDescriptor(3)),
        reference.problem("rnn_forward", *sequence),
        reference.problem("rnn_forward", *sequence, training=True),
        reference.problem("ctc_loss", sequence[0]),
    ]
    config = dnn.Config(denied_algorithms="b, a", scratch_limit=5, algorithm_mode="find")
    keys = {digest(tuning_key(each, "backend", "library", "device", config)) for each in problems}
    assert (len(keys), digest(sorted(keys))) == (len(problems), "6215d1a2797b6bb1093ffc869e8244bd")


def tune_sizes(folder, first, start, pipe):
    support = scripted(algorithm_mode="find", tuning_dir=folder)
    start.wait()
    for size in range(first, first + 30):
        support.find(support.problem("activate", np.ones(size), "abs"))
        pipe.send(size)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sixteen_processes_share_a_folder_while_some_are_killed(tmp_path):
    forking = multiprocessing.get_context("fork")  # sixteen new interpreters would take seconds
    start, processes, finished = forking.Barrier(16, timeout=60), {}, set()
    for index in range(16):
        ours, theirs = forking.Pipe(duplex=False)
        arguments = tmp_path, 1 + 10 * index, start, theirs
        processes[ours] = forking.Process(target=tune_sizes, args=arguments)
        processes[ours].start()
        theirs.close()
    victims = dict(list(processes.items())[::3])
    while victims:  # each dies at its first word, in the middle of its next record
        for pipe in multiprocessing.connection.wait(victims):
            victims.pop(pipe).kill()
    for pipe, process in processes.items():
        with pipe, contextlib.suppress(EOFError):
            while True:
                finished.add(pipe.recv())
        process.join()
    assert {process.exitcode for process in processes.values()} == {0, -signal.SIGKILL}

    records = dnn.TuningStore(tmp_path).records()  # a damaged one would warn, which fails here
    assert {record.key["problem"]["x"] for record in records} >= {f"float64[{n}]" for n in finished}
    assert len(finished) >= 160
    assert {len(record.results) for record in records} == {3}
