"""The generated part of docs/ops.md."""

import collections

import torch

from opinfo import checks, exceptions

MARKER = "<!-- `make opinfo` writes everything below. -->\n"


def summary(results):
    lines = ["| Check | Ops | Right | Right with no fallback |", "|---|---|---|---|"]
    for check in checks.CHECKS:
        verdicts = [outcomes[check][0] for outcomes in results.values() if check in outcomes]
        if total := len(verdicts):
            right, lowered = total - verdicts.count("wrong"), verdicts.count("lowered")
            cells = [f"{count} ({100 * count / total:.1f}%)" for count in (right, lowered)]
            lines.append(f"| {check} | {total} | {' | '.join(cells)} |")
    return "\n".join(lines)


def by_reason(pairs):
    groups = collections.defaultdict(list)
    for entry, reason in pairs:
        groups[reason].append(entry)
    rows = [f"| {', '.join(entries)} | {reason} |" for reason, entries in groups.items()]
    return "\n".join(["| Ops | Reason |", "|---|---|", *rows])


def differences(results):
    failed = collections.defaultdict(list)
    for name, outcomes in results.items():
        for check, (verdict, _) in outcomes.items():
            if verdict == "wrong":
                failed[name, exceptions.known_failure(name, check) or "Unexplained."].append(check)
    return by_reason((f"`{name}` ({', '.join(its)})", why) for (name, why), its in failed.items())


def rewrite(page, results):
    skipped = [(f"`{name}`", reason) for name, reason in exceptions.NOT_COMPARABLE.items()]
    version = torch.__version__.partition("+")[0]
    sections = [
        f"With torch {version} and every sample of every op:",
        summary(results),
        "### Differences",
        differences(results),
        "### Not compared",
        by_reason(skipped),
    ]
    head = page.read_text().partition(MARKER)[0]
    page.write_text(f"{head}{MARKER}\n" + "\n\n".join(sections) + "\n")
