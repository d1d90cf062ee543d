"""Answers "why is my training slow?" in plain sentences."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dynamiccl.observe.history import History
from dynamiccl.observe.links import NamedLink, links, normal_rate, slow_links
from dynamiccl.observe.records import STOCK
from dynamiccl.observe.stragglers import find_stragglers
from dynamiccl.observe.wording import (
    arm_text,
    count_text,
    few_text,
    group_text,
    network_text,
    unprobed_text,
    workload_text,
)
from dynamiccl.tuning.events import Probed
from dynamiccl.units import rate_text, size_text, time_text

MAX_OF_A_KIND = 5
SLOWDOWN_SHARE = 0.5
SLOWDOWN_SLICES, SLICE_POINTS = 50, 3
HEAVY_SHARE = 0.2
"""Of the time in collectives. A slowdown of a lighter workload does not explain a slow job."""


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str


@dataclass(frozen=True)
class Diagnosis:
    title: str
    findings: list[Finding]
    verdict: str
    """Stands in for the findings when there are none."""
    notes: list[str]

    def lines(self) -> list[str]:
        findings = [f"{finding.kind}: {finding.text}" for finding in self.findings]
        return [self.title, "", *(findings or [self.verdict]), "", *self.notes]


def diagnose(history: History) -> Diagnosis:
    findings = []
    for kind, find in (
        ("Slow link", _slow_links),
        ("Straggler", _stragglers),
        ("Slowdown", _slowdowns),
        ("Back to stock", _suspensions),
    ):
        texts = list(find(history))
        findings += [Finding(kind, text) for text in texts[:MAX_OF_A_KIND]]
        if texts[MAX_OF_A_KIND:]:
            findings.append(Finding(kind, f"and {len(texts) - MAX_OF_A_KIND:,} more."))
    members = history.widest
    title = (
        f"Run of {history.run.started_text}: {time_text(history.seconds)}, backend {members.backend}, "
        f"mode {members.mode}, policy {members.policy}."
    )
    return Diagnosis(title, findings, _verdict(history), [*_notes(history), *_log_notes(history)])


def _verdict(history: History) -> str:
    unknown = []
    hosts = len(set(history.widest.hosts))
    if hosts > 1 and not history.probes:
        unknown.append("the links were not probed")
    elif hosts == 2:
        unknown.append("two hosts have no other link to compare theirs with")
    if not history.stretches:
        unknown.append("no waits were recorded")
    return "Nothing wrong was found" + (f", but {' and '.join(unknown)}." if unknown else ".")


def _slow_links(history: History) -> Iterator[str]:
    probes = history.widest_probes
    seen: dict[tuple[str, ...], tuple[NamedLink, Probed]] = {}
    for probe in reversed(probes):
        for link in slow_links(probe.topology):
            seen.setdefault(link.hosts, (link, probe))
    for link, probe in seen.values():
        topology = probe.topology
        if link.kind == "host":
            subject = f"the link to host {link.name}"
        elif link.sides:
            sides = " and ".join(f"({few_text(hosts)})" for hosts in link.sides)
            subject = f"the uplink between the two {'zones' if 'zone' in link.name else 'racks'} {sides}"
        else:
            subject = f"the uplink of {link.name} ({few_text(link.hosts)})"
        rate, normal = rate_text(link.rate), rate_text(normal_rate(links(topology)))
        if probe is probes[-1]:
            yield f"{subject} carries {rate}, where a normal host link carries {normal}."
        else:
            when = time_text(probe.time - history.start)
            yield f"{subject} carried {rate} against a normal {normal}, {when} into the run, but not later."


def _stragglers(history: History) -> Iterator[str]:
    probes = history.widest_probes
    slow = {link.name for probe in probes[-1:] for link in slow_links(probe.topology) if link.kind == "host"}
    for straggler in find_stragglers(history):
        period = straggler.period
        cause = (
            "Its slow link may be the cause."
            if straggler.host in slow
            else "Look at its compute and data loading, not at the network."
        )
        yield (
            f"rank {straggler.rank} on {straggler.host} kept the others waiting for "
            f"{time_text(straggler.wait_seconds)} out of {time_text(period.seconds)}, and was last in "
            f"{straggler.rounds_last:,} of {count_text(period.rounds, 'round')}. {cause}"
        )


def _slowdowns(history: History) -> Iterator[str]:
    busy_seconds = sum(series.total.seconds for series in history.series.values())
    for series in history.heaviest:
        points = np.array([series.times, series.throughputs])
        points = points[:, ~np.isnan(points[1])]
        count = min(SLOWDOWN_SLICES, points.shape[1] // SLICE_POINTS)
        if count < 2 or series.total.seconds < HEAVY_SHARE * busy_seconds:
            continue
        slices = np.array_split(points, count, axis=1)
        levels = np.array([np.median(piece[1]) for piece in slices])
        peaks = np.maximum.accumulate(levels)
        worst = int(np.argmin(levels / peaks))
        limit = SLOWDOWN_SHARE * peaks[worst]
        if levels[worst] < limit:
            last_good = np.flatnonzero(levels[:worst] >= limit)[-1]
            when = time_text(slices[last_good + 1][0, 0] - history.start)
            yield (
                f"{workload_text(series.total)} fell from {rate_text(peaks[worst])} to "
                f"{rate_text(levels[worst])} about {when} into the run, and "
                f"{'stayed low' if levels[-1] < limit else 'recovered'}. Waits for late ranks are not in "
                "these figures, so a link or a host got busier."
            )


def _suspensions(history: History) -> Iterator[str]:
    for group, suspension in history.suspensions.items():
        when = time_text(suspension.time - history.start)
        yield f"{group_text(group)}, {when} into the run: {suspension.reason}"


def _notes(history: History) -> Iterator[str]:
    probes = history.widest_probes
    network = network_text(probes[-1].topology) if probes else unprobed_text(history.widest.hosts)
    yield f"The network has {network}."
    totals = [series.total for series in history.heaviest]
    if not totals:
        yield "No collective was measured."
        return
    yield (
        f"{count_text(sum(total.calls for total in totals), 'call')} moved "
        f"{size_text(sum(total.nbytes for total in totals))} in about "
        f"{time_text(sum(total.seconds for total in totals))}."
    )
    yield f"Most of that time went to {workload_text(totals[0])}, which ended on {arm_text(totals[0])}."
    yield _savings(history)
    yield (
        f"The tuner detected {count_text(history.change_count, 'change')} in throughput and switched arms "
        f"{count_text(history.switch_count, 'time')}."
    )


def _savings(history: History) -> str:
    # Groups run side by side, so only those of one rank are added up.
    first_rank = history.widest.ranks[0]
    beside = {members.group for members in history.members.values() if first_rank not in members.ranks}
    series = [each for each in history.series.values() if each.total.group not in beside]
    totals = [each.total for each in series]
    uncompared = sum(total.uncompared_nbytes for total in totals)
    saved = sum(total.saved_seconds for total in totals)
    if not saved and not uncompared and all(set(each.arms) == {STOCK} for each in series):
        return "Only stock ran, so no time was saved."
    if not any(total.stock_throughput for total in totals):
        return "Stock was not measured, so the time saved is not known."
    probing = sum(
        probe.seconds for group in history.probes.keys() - beside for probe in history.probes[group]
    )
    exploring = sum(total.exploration_seconds for total in totals)
    net = saved - probing
    text = (
        f"Tuning {'saved' if net >= 0 else 'cost'} about {time_text(abs(net))} against stock, after "
        f"{time_text(probing)} of probing and {time_text(exploring)} lost to exploring. This is an estimate "
        "from stock's occasional measurements, and counts time that overlapped with compute."
    )
    if uncompared:
        text += f" It leaves out {size_text(uncompared)} sent while stock had no valid measurement."
    return text


def _log_notes(history: History) -> Iterator[str]:
    if history.unfinished_count:
        yield "The log has no end: the job is still running, was killed, or could not write."
    if history.damaged_count:
        yield (
            f"The totals leave out {count_text(history.damaged_count, 'damaged line')}, "
            f"starting at {history.first_damage}."
        )
