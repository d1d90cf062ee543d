"""The few lines that rank 0 prints at exit."""

from dynamiccl.observe import wording
from dynamiccl.observe.tally import OTHER, Tally

MAX_ROWS = 6


def summarize(tally: Tally) -> str:
    groups = [(group.members, group.topology) for group in tally.groups.values() if group.members]
    if not groups:
        return ""
    members, topology = max(groups, key=lambda group: (len(group[0].ranks), bool(group[1])))
    network = wording.network_text(topology) if topology else wording.unprobed_text(members.hosts)
    lines = [f"dynamiccl ({members.mode}): {network}"]

    totals = [(key[0], workload.total) for key, workload in tally.workloads.items() if workload.total]
    named = [total for group, total in totals if group != OTHER]
    shown = sorted(named, key=lambda total: (total.seconds, total.nbytes), reverse=True)[:MAX_ROWS]
    for total in sorted(shown, key=lambda total: (total.group != "world", total.group, total.size)):
        calls = wording.count_text(total.calls, "call")
        lines.append(f"  {wording.workload_text(total)}, {calls}: {wording.arm_text(total)}")
    if rest := sum(total.calls for _, total in totals) - sum(total.calls for total in shown):
        lines.append(f"  and {wording.count_text(rest, 'call')} at other sizes")
    if not totals:
        lines.append("  no collective was measured")
    if suspended := [(name, group) for name, group in tally.groups.items() if group.suspensions]:
        names = wording.few_text([wording.group_text(name) for name, _ in suspended], 2)
        lines.append(f"  {names} went back to stock: {suspended[0][1].suspension_reason}")
    return "\n".join(map(wording.printable, lines))
