"""`dnnbackend tune`: runs find mode on the problems of logs, ahead of time."""

import argparse
import collections
import tempfile
from collections.abc import Sequence

import attrs

from dnnbackend.cli import files
from dnnbackend.cli.backends import Target, add_backend_option, open_targets
from dnnbackend.cli.measure import planned
from dnnbackend.cli.measure.memory import check_host_memory
from dnnbackend.cli.measure.running import FAILURES, failure
from dnnbackend.cli.ranks import ClaimingStore, share_of
from dnnbackend.cli.report.model import left_out
from dnnbackend.cli.terminal import complain, counted, progress, say
from dnnbackend.cli.wording import abridged, label
from dnnbackend.config import launchers, read_settings
from dnnbackend.config.values import LOCAL_RANK
from dnnbackend.driver.logs import Entry
from dnnbackend.errors import BackendUnavailableError, InvalidArgumentError, UnsupportedError
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.tuning_store import TuningStore
from dnnbackend.registry import first_with_devices

_FAILED = "failed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files.add_logs_argument(parser)
    add_backend_option(parser)
    parser.add_argument(
        "--exhaustive", action="store_true", help="let the vendor tune its kernels too"
    )


def check_writable(store: TuningStore) -> None:
    """Raises if the store is not writable. By itself it would only warn, and use memory."""
    try:
        store.folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=store.folder).close()
    except OSError as error:
        message = f"cannot write to the tuning store {store.folder}: {error.strerror}"
        raise InvalidArgumentError(message) from None


def _is_left_untimed_by_a_rule(plan: Plan) -> bool:
    ruling = plan.choice.ruling
    if ruling is None:
        return False
    return ruling.config.algorithm_mode == "immediate" or bool(
        ruling.run_on or ruling.prefers(plan.algorithm)
    )


def _tune(target: Target, entry: Entry, exhaustive: bool, known: set[str]) -> tuple[str, str]:
    """Tunes and stores one problem. Returns the verdict to print, and the fastest algorithm."""
    if entry.controls.algorithm or entry.controls.algorithm_mode == "immediate":
        raise UnsupportedError("its -S/--solution rules out a search")
    search = exhaustive or entry.controls.search
    support = target.configured(attrs.evolve(entry.controls, algorithm_mode="find", search=search))
    check_host_memory(entry.job, support.device)
    plan = planned(support, entry.job.problem)
    if records := [each.choice.record for each in plan.with_its_steps() if each.choice.record]:
        for record in filter(support.tuning_store.is_unsaved, records):
            support.tuning_store.save(record)  # retry the write, to raise its error if it persists
        is_known = {str(record.to_json()) for record in records} <= known
        return "already tuned" if is_known else "tuned", plan.algorithm
    if _is_left_untimed_by_a_rule(plan):
        return "decided by a rule", plan.algorithm
    if len(support.runners(plan.problem)) > 1 and not getattr(plan.problem, "origin", None):
        raise MemoryError("its algorithms could not all be timed")
    return "without a choice", plan.algorithm


def _tune_all(target: Target, entries: Sequence[Entry], exhaustive: bool, prefix: str) -> bool:
    """Whether no problem failed. Each line that it prints starts with `prefix`."""
    support, verdicts = target.support, collections.Counter[str]()
    shelves = support.tuning_store, *support._shipped_tuning
    known = {str(record.to_json()) for shelf in shelves for record in shelf.records()}
    with progress(f"tuning {target.name}", len(entries), is_shown=not prefix) as advance:
        for entry in entries:
            try:
                verdict, winner = _tune(target, entry, exhaustive, known)
                say(f"{prefix}  {verdict}, {winner}: {abridged(label(entry.job))}")
            except FAILURES as error:
                verdict, failed = _FAILED, failure(error)
                complain(f"{prefix}{entry.file}:{entry.line}: {failed.status}: {failed.detail}")
            verdicts[verdict] += 1
            support.device.trim_pools()
            advance()
    counts = "".join(f", {count:,} {verdict}" for verdict, count in verdicts.items())
    total = counted(verdicts.total(), "problem")
    say(f"{prefix}{total}{counts}; the store is {support.tuning_store.folder}")
    return not verdicts[_FAILED]


def _refuse_fallback(names: Sequence[str], targets: Sequence[Target]) -> None:
    """A rank that tuned its share for another backend would leave the store incomplete."""
    requested: Sequence[str | None] = names or [None]
    for name, target in zip(requested, targets, strict=True):
        usual = first_with_devices(name)
        if usual and type(target.support) is not usual:
            raise BackendUnavailableError(
                f"this rank cannot use the {usual.name} backend, which has "
                f"{counted(usual.device_count(), 'device')} here; start one rank for each device"
            )


def run(arguments: argparse.Namespace) -> int:
    place = launchers.place()
    is_shared = place.size > 1
    if is_shared and files.STANDARD in arguments.files:
        raise InvalidArgumentError("every rank must read the whole log, so give a file and not -")
    # A configured device is kept, since a wrapper script may set one for each rank.
    targets = open_targets(arguments.backend, None if "device" in read_settings({}) else LOCAL_RANK)
    if is_shared:
        _refuse_fallback(arguments.backend, targets)
    workload = files.read_logs(arguments.files)
    entries, all_good = share_of(workload.entries, place), not workload.bad_line_count
    prefix = f"[rank {place.rank}] " if is_shared else ""
    for target in targets:
        support, heading = target.support, str(target)
        check_writable(support.tuning_store)
        if is_shared:
            support.tuning_store = ClaimingStore(support.tuning_store.folder)
            share = f"{len(entries):,} of {counted(len(workload.entries), 'problem')}"
            heading += f"; {support.device} takes {share}, as one of {place.size:,} ranks"
        say(prefix + heading)
        all_good &= _tune_all(target, entries, arguments.exhaustive, prefix)
    if place.rank == 0:
        for line in left_out(workload):
            say(prefix + line)
    return int(not all_good)
