"""Words a program, and a difference, for the person who has to find the cause."""

import json
import re
from textwrap import indent

OUTPUT_LINES = 80


def show(program):
    head = {name: value for name, value in program.items() if name not in ("steps", "at_exit")}
    lines = [json.dumps(head), *(f"{where}: {json.dumps(step)}" for where, step in places(program).items())]
    if program["at_exit"]:
        lines.append(f"at_exit is registered before enable: {program['at_exit']['before_enable']}")
    return "\n".join(lines)


def places(program):
    """Each step by its place, without the steps inside it."""
    found = {}

    def visit(steps, prefix):
        for index, step in enumerate(steps):
            inner = {"steps", "blocks", "threads"}
            found[f"{prefix}{index}"] = {name: value for name, value in step.items() if name not in inner}
            visit(step.get("steps", ()), f"{prefix}{index}.")
            for number, block in enumerate(step.get("blocks") or step.get("threads", ())):
                visit(block, f"{prefix}{index}.{number}.")

    visit(program["steps"], "")
    visit(program["at_exit"]["steps"] if program["at_exit"] else (), "at_exit.")
    return found


def describe(seed, program, verdict):
    difference = verdict.difference
    if verdict.excuse:
        return f"seed {seed}: excused ({verdict.excuse})"
    lines = [f"seed {seed}: {difference.kind}: {difference.text}"]
    steps, where = places(program), re.sub(r"#\d+", "", difference.where or "")
    while where and where not in steps:  # a hook's inner calls lie below its own place
        where = where.rpartition(".")[0]
    if where:
        lines.append(f"  step {where}: {json.dumps(steps[where])}")
    outcome = verdict.stock if difference.kind == "invalid program" else verdict.ours
    for rank, output in enumerate(outcome.outputs):
        last = next(reversed(outcome.results[rank]), None)
        lines.append(f"  rank {rank}: exit code {outcome.exit_codes[rank]}, last result at step {last}")
        # The list of extension modules that follows a fatal error is long and says nothing.
        kept = [line for line in output.splitlines() if line and not line.startswith("Extension modules")]
        lines += [indent(line, "    ") for line in kept[-OUTPUT_LINES:]]
    return "\n".join(lines)
