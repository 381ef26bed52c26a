"""`dnnbackend tuning`: manages the tuning store."""

import argparse
import json
import os

from dnnbackend.cli.backends import SIMULATED
from dnnbackend.cli.terminal import complain, counted, duration, say, table
from dnnbackend.cli.tune import check_writable
from dnnbackend.config import Config
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.planning.tuning_record import EXPORT_FORMAT, TuningRecord
from dnnbackend.planning.tuning_store import TuningStore, read_export
from dnnbackend.runtime.device import names_a_simulator

_MAX_CELL_WIDTH = 200  # characters; otherwise one long cell would widen every row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_subparsers(dest="action", required=True).add_parser
    add("list", help="show each record").add_argument("--json", action="store_true", help="as JSON")
    add("export", help="write all records to one file").add_argument("file", metavar="FILE")
    add("import", help="add the records of an export").add_argument("file", metavar="FILE")
    add("clear", help="delete all records")


def _settings(value: object) -> str:
    if not isinstance(value, dict):
        return str(value).replace(" ", "")
    return " ".join(f"{name}={_settings(each)}" for name, each in value.items())


def _cells(record: TuningRecord) -> list[str]:
    """A record's row in the table. An imported key may lack any field, or hold any value."""
    key, best = record.key, record.results[0] if record.results else None
    names = [str(key.get(name, "-")) for name in ("backend", "library", "device")]
    return [
        *(name[:_MAX_CELL_WIDTH] for name in names),
        *((best.algorithm[:_MAX_CELL_WIDTH], duration(best.time)) if best else ("-", "-")),
        f"{key.get('operation', '-')} {_settings(key.get('problem', ''))}",
    ]


def _list(store: TuningStore, as_json: bool) -> None:
    records = store.records()
    if as_json:
        print(json.dumps([record.to_json() for record in records], indent=1))
        return
    if rows := sorted(map(_cells, records), key=lambda row: (*row[:3], row[-1])):
        heads = ["backend", "library", "device", "fastest", "time", "problem"]
        say(table([heads, *rows], right=[4]))
    for device in sorted({row[2] for row in rows if names_a_simulator(row[2])}):
        say(f"{device} is a {SIMULATED}")
    say(f"{counted(len(records), 'record')} in {store.folder}")


def _may_replace(name: str) -> bool:
    """Whether an export may overwrite the file: `tuning export model.log` must not lose a log."""
    if os.path.realpath(name).lower().endswith(".json") or not os.path.exists(name):
        return True
    with open(name, "rb") as file:
        start = file.read(256)
    return not start or EXPORT_FORMAT.encode() in start


def _import(store: TuningStore, name: str) -> int:
    """Imports an export. Records that cannot be written to disk are failures."""
    records, failures = read_export(name), []
    check_writable(store)
    for record in records:
        try:
            store.save(record)
        except InvalidArgumentError as error:
            failures.append(str(error))
    written = len(records) - len(failures)
    if written or not failures:
        say(f"imported {counted(written, 'record')} into {store.folder}")
    if failures:
        complain(f"error: {counted(len(failures), 'record')} not imported; {failures[0]}")
    return int(bool(failures))


def run(arguments: argparse.Namespace) -> int:
    store = TuningStore(Config.load().tuning_dir)
    if arguments.action == "list":
        _list(store, arguments.json)
    elif arguments.action == "export":
        name = arguments.file
        if name == "-" or (os.path.exists(name) and not os.path.isfile(name)):
            raise InvalidArgumentError(f"cannot export to {name}: give the name of a plain file")
        if not _may_replace(name):
            raise InvalidArgumentError(
                f"cannot export to {name}: only an export or a .json file is replaced"
            )
        if not store.records():  # an empty export is useless, and might overwrite a good one
            raise InvalidArgumentError(f"there is nothing to export in {store.folder}")
        say(f"exported {counted(store.export_to(name), 'record')} to {name}")
    elif arguments.action == "import":
        return _import(store, arguments.file)
    else:
        count = len(store.records())
        store.clear()
        say(f"deleted {counted(count, 'record')} from {store.folder}")
    return 0
