"""`dnnbackend conv ...` and the other operations: one of MIOpenDriver's commands."""

import json
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from dnnbackend.arguments import suggest
from dnnbackend.cli.backends import BACKEND_HELP, Target, open_targets
from dnnbackend.cli.measure import Outcome, measure
from dnnbackend.cli.terminal import complain, say, table
from dnnbackend.cli.wording import MEASUREMENT_HEADS, label, measurement_cells, shapes
from dnnbackend.driver import Job, parse_command
from dnnbackend.driver.parsing import BASES, is_base, is_program
from dnnbackend.errors import InvalidArgumentError

_OUR_OPTIONS = {
    "--backend NAME": BACKEND_HELP,
    "--json": "print the results as JSON",
    "--explain": "verify and time every algorithm, and say how the choice was made",
    "-h, --help": "show this help",
}


@attrs.define
class _Arguments:
    """Separates our options from the driver's flags. argparse cannot parse `-!` or `-S -1`."""

    driver: list[str] = attrs.field(factory=list)
    backends: list[str] = attrs.field(factory=list)
    switches: set[str] = attrs.field(factory=set)

    def read(self, words: Iterable[str]) -> None:
        rest = iter(words)
        for word in rest:
            name, equals, value = word.partition("=")
            if name == "--backend":
                self.backends.append(value if equals else next(rest, ""))
                if not self.backends[-1] or self.backends[-1].startswith("-"):
                    raise InvalidArgumentError("--backend needs a name")
            elif word in ("--json", "--explain", "--help", "-h"):
                self.switches.add(word)
            else:
                self.driver.append(word)


def _help(base: str) -> str:
    family = BASES[base]
    rows = [
        (", ".join([*(f"-{s}" for s in flag.shorts), f"--{flag.long}"]), flag.default, flag.help)
        for flag in family.flags
        if flag.honoured
    ]
    refused = ", ".join(str(flag) for flag in family.flags if not flag.honoured)
    parts = [
        f"usage: dnnbackend {'|'.join(family.bases)} [FLAG VALUE]... [OPTIONS]",
        f"Verifies and times {family.summary}.",
        "MIOpenDriver's flags, with their defaults:\n" + table(rows, indent="  "),
        textwrap.fill(f"Accepted only at their defaults: {refused}.", 96) if refused else "",
        "options:\n" + table(list(_OUR_OPTIONS.items()), indent="  "),
    ]
    return "\n\n".join(filter(None, parts))


def _show(job: Job, outcome: Outcome) -> None:
    others = sorted(outcome.others, key=lambda each: each.seconds or math.inf)
    measured = outcome.chosen, *others
    rows = [measurement_cells(job.problem, each) for each in measured]
    if others:
        rows[0][0] += " (chosen)"
    say("\n" + shapes(job.problem))
    say(table([MEASUREMENT_HEADS, *rows], right=range(1, 6), indent="  "))
    details = [": ".join(filter(None, (m.algorithm, m.detail))) for m in measured if m.detail]
    for text in filter(None, [*details, outcome.explanation.partition("\n")[2]]):
        say(textwrap.indent(textwrap.dedent(text), "  "))


def _to_json(target: Target, job: Job, outcome: Outcome) -> dict[str, Any]:
    problem = job.problem
    result = {
        "backend": target.name,
        "operation": problem.op.name,
        "command": label(job),
        "shapes": {name: spec.shape for name, spec in problem.operands.items()},
        **outcome.chosen.to_json(problem),
    }
    if outcome.explanation:
        result["other_algorithms"] = [each.to_json(problem) for each in outcome.others]
        result["explanation"] = outcome.explanation
    return result


def run(words: Sequence[str], subcommands: Iterable[str]) -> int:
    base, *rest = (words[1:] if is_program(words[0]) else words) or [""]
    if not is_base(base):
        hint = suggest(base[:60], [*subcommands, *BASES])
        raise InvalidArgumentError(f"there is no command {base!r:.60}; {hint}")
    arguments = _Arguments()
    arguments.read(rest)
    if arguments.switches & {"-h", "--help"} and base in BASES:
        say(_help(base))
        return 0
    command, targets = parse_command([base, *arguments.driver]), open_targets(arguments.backends)
    as_json, explain = "--json" in arguments.switches, "--explain" in arguments.switches
    for note in command.notes:
        complain(f"note: {note}")
    results, all_good = [], True
    for target in targets:
        if not as_json:
            say(str(target) if target is targets[0] else f"\n{target}")
        for job in command.jobs:
            outcome = measure(target.configured(command.controls), job, command.controls, explain)
            all_good &= outcome.is_good
            results.append(_to_json(target, job, outcome))
            if not as_json:
                _show(job, outcome)
    if as_json:
        backends = [target.to_json() for target in targets]
        print(json.dumps({"backends": backends, "results": results}, indent=1))
    return int(not all_good)
