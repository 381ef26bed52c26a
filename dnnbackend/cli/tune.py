"""`dnnbackend tune`: runs find mode on the problems of logs, ahead of time."""

import argparse
import collections
import tempfile

import attrs

from dnnbackend.cli import files
from dnnbackend.cli.backends import Target, add_backend_option, open_targets
from dnnbackend.cli.measure import planned
from dnnbackend.cli.measure.memory import check_host_memory
from dnnbackend.cli.measure.running import FAILURES, failure
from dnnbackend.cli.report.model import left_out
from dnnbackend.cli.terminal import complain, counted, progress, say
from dnnbackend.cli.wording import abridged, label
from dnnbackend.driver.logs import Entry
from dnnbackend.errors import InvalidArgumentError, UnsupportedError
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.tuning_record import TuningRecord, tuning_key
from dnnbackend.planning.tuning_store import TuningStore
from dnnbackend.support import DnnSupport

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


def _records(support: DnnSupport, plan: Plan) -> list[TuningRecord]:
    """The stored records for a plan's problem and, recursively, for its steps."""
    key = tuning_key(
        plan.problem, support.name, support.version, support.device.name, support.config
    )
    own = support.tuning_store.get(key)
    of_steps = [record for step in plan.steps for record in _records(support, step)]
    return [own, *of_steps] if own else of_steps


def _tune(target: Target, entry: Entry, exhaustive: bool, known: set[str]) -> tuple[str, str]:
    """Tunes and stores one problem. Returns the verdict to print, and the fastest algorithm."""
    if entry.controls.algorithm or entry.controls.algorithm_mode == "immediate":
        raise UnsupportedError("its -S/--solution rules out a search")
    search = exhaustive or entry.controls.search
    support = target.configured(attrs.evolve(entry.controls, algorithm_mode="find", search=search))
    check_host_memory(entry.job, support.device)
    plan = planned(support, entry.job.problem)
    if records := _records(support, plan):
        for record in filter(support.tuning_store.is_unsaved, records):
            support.tuning_store.save(record)  # retry the write, to raise its error if it persists
        is_known = {str(record.to_json()) for record in records} <= known
        return "already tuned" if is_known else "tuned", plan.algorithm
    if len(support.runners(plan.problem)) > 1 and not getattr(plan.problem, "origin", None):
        raise MemoryError("its algorithms could not all be timed")
    return "without a choice", plan.algorithm


def run(arguments: argparse.Namespace) -> int:
    targets = open_targets(arguments.backend)
    workload = files.read_logs(arguments.files)
    all_good = not workload.bad_line_count
    for target in targets:
        store, verdicts = target.support.tuning_store, collections.Counter[str]()
        check_writable(store)
        known = {str(record.to_json()) for record in store.records()}
        say(str(target))
        with progress(f"tuning {target.name}", len(workload.entries)) as advance:
            for entry in workload.entries:
                try:
                    verdict, winner = _tune(target, entry, arguments.exhaustive, known)
                    say(f"  {verdict}, {winner}: {abridged(label(entry.job))}")
                except FAILURES as error:
                    verdict, failed = _FAILED, failure(error)
                    complain(f"{entry.file}:{entry.line}: {failed.status}: {failed.detail}")
                verdicts[verdict] += 1
                target.support.device.trim_pools()
                advance()
        counts = "".join(f", {count:,} {verdict}" for verdict, count in verdicts.items())
        say(f"{counted(verdicts.total(), 'problem')}{counts}; the store is {store.folder}")
        all_good &= not verdicts[_FAILED]
    for line in left_out(workload):
        say(line)
    return int(not all_good)
