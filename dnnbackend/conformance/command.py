"""`dnnbackend conform`. Importing this needs neither hypothesis nor pytest."""

import argparse
import importlib.util
import os
import platform
from pathlib import Path
from typing import Any

from dnnbackend import __version__
from dnnbackend.arguments import as_finite, as_int
from dnnbackend.atomic import write_users_file
from dnnbackend.config import Config
from dnnbackend.errors import BackendUnavailableError, InvalidArgumentError
from dnnbackend.registry import get_backend, look_in_working_directory

# These put every runner on offer, TF32 ones too, and keep all work on the backend.
SETTINGS: dict[str, Any] = {
    "algorithm_mode": "immediate",
    "allow_deviations": True,
    "allow_tf32": True,
    "best_algorithm_only": False,
    "host_fallback": False,
    "rules": (),
}
_JOBS = min(os.cpu_count() or 1, 4)


def add_jobs_option(parser: argparse.ArgumentParser) -> None:
    text = f"processes to run in (default: {_JOBS})"
    parser.add_argument("--jobs", "-j", type=int, default=_JOBS, metavar="N", help=text)


def require_hypothesis(command: str) -> None:
    if importlib.util.find_spec("hypothesis") is None:
        raise BackendUnavailableError(f'{command} needs hypothesis: pip install ".[conformance]"')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--backend", metavar="NAME", help="a name or module:Class (default: from the configuration)"
    )
    add(
        "-k",
        action="append",
        default=[],
        metavar="TEXT",
        help="only where OPERATION-TYPE contains this; may be repeated",
    )
    add(
        "--require",
        action="append",
        default=[],
        metavar="PATTERN",
        help="fail if an operation, type or OPERATION-TYPE that matches is unsupported; "
        "may be repeated",
    )
    size = parser.add_mutually_exclusive_group().add_argument
    size("--profile", choices=["quick", "thorough"], help="default: quick")
    size("--cases", type=int, metavar="N", help="drawn cases for each operation and type")
    add("--seed", type=int, default=0)
    add("--deviations", type=Path, metavar="FILE", help="declared deviations, in TOML")
    add("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    add("--markdown", type=Path, metavar="FILE", help="also write the report as Markdown")
    add_jobs_option(parser)
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for one case (default: 600)")
    add("--no-shrink", action="store_true", help="report a failure as it was first drawn")


def _check_report_paths(arguments: argparse.Namespace) -> None:
    taken = {arguments.deviations.resolve()} if arguments.deviations else set()
    for flag, path in ("--json", arguments.json), ("--markdown", arguments.markdown):
        if path is None:
            continue
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InvalidArgumentError(f"{flag} {path} cannot be written")
        if path.resolve() in taken:
            raise InvalidArgumentError(f"{flag} {path} is already used for something else")
        taken.add(path.resolve())


def run(arguments: argparse.Namespace) -> int:
    """0 if the backend conforms, else 1. Bad arguments raise a `DnnError`."""
    require_hypothesis("conform")
    from dnnbackend.conformance import suite, workers
    from dnnbackend.conformance.deviations import read_deviations
    from dnnbackend.conformance.report import Report, terminal_row

    profile = arguments.profile or ("quick" if arguments.cases is None else "custom")
    cases = (
        suite.case_count(profile)
        if arguments.cases is None
        else as_int("--cases", arguments.cases, 1)
    )
    jobs = as_int("--jobs", arguments.jobs, 1)
    timeout = as_finite("--timeout", arguments.timeout, 1, 1e6)
    _check_report_paths(arguments)
    chosen = {} if arguments.backend is None else {"backend": arguments.backend}
    config = Config.load(**SETTINGS, **chosen)
    look_in_working_directory(config.backend)
    support = get_backend(config=config)
    # Only now, since the backend's module may have added operations to the suite.
    every, selected = suite.select(), suite.select(arguments.k)
    required = suite.select_required(arguments.require)
    pairs = [pair for pair in every if pair in selected or pair in required]
    deviations = read_deviations(arguments.deviations) if arguments.deviations else ()
    backend = (
        config.backend
        if isinstance(config.backend, str) and config.backend != "auto"
        else support.name
    )

    limits = {name: getattr(config, name) for name in ("denied_algorithms", "scratch_limit")}
    limits |= {"deterministic": config.deterministic or None, "-k": arguments.k}
    limits["--require"] = arguments.require
    context = {
        "backend": backend,
        "library": support.version,
        "device": support.device.name,
        "host": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "dnnbackend": __version__,
        "profile": f"{profile}, {cases} drawn cases for each operation and type",
        "seed": str(arguments.seed),
        **{name: str(value) for name, value in limits.items() if value or value == 0},
    }
    if jobs > 1:  # the processes use the cores, so BLAS's own threads would only compete
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    print(Report(context, []).terminal_header(), flush=True)
    options = {"cases": cases, "seed": arguments.seed, "deviations": deviations, "backend": backend}
    results = []
    for result in workers.results(
        config, pairs, jobs, timeout, shrink=not arguments.no_shrink, **options
    ):
        print(terminal_row(result.cells()), flush=True)
        results.append(result)

    seen = {reason for result in results for reason in result.deviations}
    unseen = [each.reason for each in deviations if each.reason not in seen]
    report = Report(context, results, unseen, required, len(every))
    for path, text in (arguments.json, report.to_json), (arguments.markdown, report.to_markdown):
        if path:
            write_users_file(path, text().encode())
    print(report.terminal_summary())
    return 0 if report.conforms else 1
