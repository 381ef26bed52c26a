"""`dnnbackend replay`, `tune` and `tuning`."""

import csv
import errno
import io
import json
import os
from html.parser import HTMLParser

import pytest

CONV, LRN = "conv -n 1 -c 2 -H 5 -W 5 -k 2 -y 3 -x 3 -F 1", "lrn -n 1 -c 3 -H 4 -W 4 -F 1"
NARROW = "tests.backends:Narrow"


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "model.log"
    path.write_text(f"{CONV}\nnoise\n{LRN}\n{CONV}\nMIOpenDriver dropout -n 2\n")
    return path


def test_replay_merges_runs_and_lists_what_is_outside(support, cli, log):
    ran = cli(f"replay model.log --backend {support.name} --json r.json --csv r.csv --html r.html")
    assert ran.status == 0
    assert "2 distinct problems in 3 calls" in ran.out
    assert "dropout (1 line)" in ran.out
    texts = [(log.parent / f"r.{form}").read_text() for form in ("json", "csv", "html")]
    report, simulated = json.loads(texts[0]), "simulated" in support.device.name
    assert report["backends"][0]["counts"] == {"verified": 2}
    assert report["backends"][0]["simulated"] == simulated
    assert ("timings are meaningless" in texts[2]) == simulated
    rows = list(csv.DictReader(io.StringIO(texts[1])))
    [conv] = (row for row in rows if row["command"] == CONV)
    assert float(conv["total_seconds"]) == 2 * float(conv["kernel_seconds"])
    assert float(rows[0]["total_seconds"]) >= float(rows[1]["total_seconds"])


def test_backends_stand_side_by_side_and_unsupported_fails(cli, log):
    ran = cli(f"replay model.log --backend reference --backend {NARROW}")
    assert ran.status == 1
    assert f"model.log:3: UNSUPPORTED on {NARROW}" in ran.out
    assert f"{NARROW}: 1 verified, 1 unsupported" in ran.out
    assert "reference: 2 verified" in ran.out


def test_a_bad_line_is_reported_and_the_rest_runs(cli, log):
    log.write_text(f"{CONV} -n x\n{LRN}\n")
    ran = cli("replay model.log --no-verify --iterations 1")
    assert ran.status == 1
    assert "model.log:1: -n/--batchsize cannot be 'x'" in ran.err
    assert "reference: 1 unverified" in ran.out


def test_long_lists_are_abridged_only_in_the_table(cli, log):
    command = "ctc -n 12 -c 9 -k 20,19,18,17,16,15,14,13,12,11 -l 5"
    log.write_text(f"{command} # differs in zero_infeasible")
    ran = cli("replay model.log --dry-run --csv r.csv")
    assert "-k 20,19,18,17,... -l 5" in ran.out
    assert "not as the call was made" in ran.err
    assert command in (log.parent / "r.csv").read_text()


def test_a_dry_run_needs_no_backend(cli, log, monkeypatch):
    monkeypatch.setenv("DNNBACKEND_BACKEND", "missing")
    ran = cli("replay model.log --dry-run --top 1 --html r.html")
    assert ran.status == 0
    assert "and 1 more problem" in ran.out
    assert "verified" not in ran.out + (log.parent / "r.html").read_text()


def test_users_text_stays_text(cli, tmp_path):
    name = "=1+1<img src=x>[red]\x1b[2J.log"
    (tmp_path / name).write_text(f"{LRN}\nconv -n <script>\x07\x9b\n")
    ran = cli("replay --html r.html --csv r.csv", name)
    assert all(line.isprintable() for line in (ran.out + ran.err).split("\n"))
    assert "[red]" in ran.err
    [row] = csv.DictReader(io.StringIO((tmp_path / "r.csv").read_text()))
    assert row["file"].startswith("'=1+1")
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(page := (tmp_path / "r.html").read_text())
    assert "&lt;script&gt;" in page
    assert not tags & {"script", "img", "link"}


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("model.log missing.log", 2, "cannot read missing.log"),
        (".", 2, "cannot read ."),
        ("old.html", 2, "would overwrite a log"),
        ("model.log --csv no/r.csv", 2, "cannot write no/r.csv"),
        ("model.log --csv .", 2, "it is a folder"),
        ("model.log --csv r --json r", 2, "would overwrite the output of --csv"),
        ("model.log --csv --json", 2, "would overwrite the output of --csv"),
        ("model.log --dry-run --backend reference", 2, "--backend has no effect"),
        ("model.log --backend refrence", 2, "did you mean 'reference'"),
        ("model.log --top 0", 2, "--top"),
        ("model.log --backend tests.cli.faulty:Interrupted", 130, "interrupted"),
    ],
)
def test_a_failed_run_loses_nothing(cli, log, words, status, message):
    (old := log.parent / "old.html").write_text("kept")
    ran = cli(f"replay {words} --html old.html")
    assert ran.status == status
    assert message in ran.err
    assert old.read_text() == "kept"
    assert sorted(path.name for path in log.parent.iterdir()) == ["model.log", "old.html"]


def test_a_forgotten_file_name_costs_no_log(cli, log):
    (log.parent / "other.log").write_text(LRN)
    before = log.read_text()
    assert cli("replay --json model.log other.log").status == 2
    assert log.read_text() == before


def test_a_log_without_commands_is_an_error(cli, log):
    log.write_text("epoch 1\n")
    ran = cli("replay model.log")
    assert ran.status == 2
    assert "MIOPEN_ENABLE_LOGGING_CMD" in ran.err


def test_tune_resumes_after_an_interruption(cli, log):
    assert cli("tune model.log --backend tests.cli.faulty:Interrupted").status == 130
    [first] = cli("tuning list --json").json
    ran = cli("tune model.log")
    assert ran.status == 0
    assert "2 problems, 1 already tuned, 1 tuned" in ran.out
    assert first in cli("tuning list --json").json
    assert "the fastest in the tuning store" in cli(f"{LRN} --explain").out


def test_tune_runs_on_every_backend(support, cli, log):
    log.write_text(f"{CONV}\nrnn -n 2 -k 2 -W 4 -H 4\n")
    assert cli(f"tune model.log --backend {support.name}").status == 0
    assert " already tuned" in cli(f"tune model.log --backend {support.name}").out


def test_tune_refuses_a_store_that_it_cannot_write(cli, log):
    (log.parent / "store").write_text("a file")
    ran = cli("tune model.log")
    assert ran.status == 2
    assert "cannot write to the tuning store" in ran.err


def fill_the_disk(monkeypatch, after=0):
    """Files can still be made, but only so many more can be written."""
    fsync, room = os.fsync, iter(range(after))

    def unless_full(file):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(file)

    monkeypatch.setattr(os, "fsync", unless_full)


@pytest.mark.parametrize(("room", "summary"), [(0, "2 failed"), (1, "1 tuned, 1 failed")])
def test_tune_counts_only_what_it_stored(cli, log, monkeypatch, room, summary):
    log.write_text(f"{LRN}\n{LRN} -N 3\n")
    fill_the_disk(monkeypatch, room)
    ran = cli("tune model.log")
    assert (ran.status, len(cli("tuning list --json").json)) == (1, room)
    assert f"2 problems, {summary};" in ran.out
    assert "model.log:2: error: cannot write the tuning record" in ran.err


@pytest.mark.parametrize("room", [0, 1])
def test_import_counts_only_what_it_stored(cli, log, monkeypatch, room):
    for command in "tune model.log", "tuning export all.json", "tuning clear":
        cli(command)
    fill_the_disk(monkeypatch, room)
    ran = cli("tuning import all.json")
    assert (ran.status, len(cli("tuning list --json").json)) == (1, room)
    assert ran.out.startswith("imported 1 record") if room else not ran.out
    assert "not imported" in ran.err
    assert "No space left" in ran.err


@pytest.mark.parametrize("command", ["tuning export", "replay - --dry-run --json"])
def test_a_link_does_not_let_an_output_replace_a_log(cli, log, command):
    before = log.read_text()
    cli("tune model.log")
    (log.parent / "link.json").symlink_to(log)
    ran = cli(command, "link.json")
    assert (ran.status, log.read_text()) == (2, before)
    assert "replace" in ran.err


@pytest.mark.parametrize("name", ["missing/../model.log", "missing/"])
def test_an_export_needs_its_folder(cli, log, name):
    cli("tune model.log")
    before = log.read_text(), set(log.parent.iterdir())
    assert cli("tuning export", name).status == 2
    assert (log.read_text(), set(log.parent.iterdir())) == before


def test_tuning_export_clear_import(cli, log):
    cli("tune model.log")
    records = cli("tuning list --json").json
    assert "exported 2 records" in cli("tuning export all.json").out
    assert "deleted 2 records" in cli("tuning clear").out
    assert cli("tuning export all.json").status == cli("tuning import model.log").status == 2
    assert "imported 2 records" in cli("tuning import all.json").out
    assert cli("tuning list --json").json == records
    assert "convolve x=float32[1,2,5,5]" in cli("tuning list").out


def test_an_export_replaces_an_export_but_no_log(cli, log):
    before = log.read_text()
    cli("tune model.log")
    assert cli("tuning export model.log").status == 2
    assert log.read_text() == before
    assert cli("tuning export saved").status == cli("tuning export saved").status == 0
