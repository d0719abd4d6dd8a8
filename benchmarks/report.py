"""Turns the results of compare.py into Markdown tables and a chart."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence

from harness import STEADY_JOBS, WORKLOADS, Result

# One round's results, by engine.
Round = dict[str, Result]
Groups = dict[str, list[Round]]
Figure = Callable[[Round], float]

TIERS = ("xla", "compiled")


def ratio(ours: str, peer: str, field: str) -> Figure:
    return lambda runs: runs[ours][field] / runs[peer][field]


def by_turn(ours: str, peer: str) -> Figure:
    """The median ratio of step times within a turn."""

    def figure(runs: Round) -> float:
        turns = zip(runs[ours]["turn_step_ms"], runs[peer]["turn_step_ms"], strict=True)
        return statistics.median(a / b for a, b in turns)

    return figure


RATIOS: list[tuple[str, Figure]] = [
    ("Two ranks, against eager DDP on gloo", by_turn("xla, two ranks", "eager, two ranks")),
    ("Two ranks, against tuned DDP", by_turn("xla, two ranks", "tuned, two ranks")),
    ("One rank, against eager", by_turn("xla", "eager")),
    ("One rank, against tuned eager", by_turn("xla", "tuned")),
    ("One rank, against Inductor", by_turn("xla", "inductor")),
    ("One rank, against JAX", by_turn("xla", "jax")),
    ("One rank, against the release", by_turn("xla", "release")),
    (
        "One rank on two cores, against itself on one",
        by_turn("xla, two cores", "on one, two cores"),
    ),
    ("One rank on two cores, against eager", by_turn("xla, two cores", "eager, two cores")),
    ("Compiled: two ranks, against eager DDP", by_turn("compiled, two ranks", "eager, two ranks")),
    ("Compiled: one rank, against eager", by_turn("compiled", "eager")),
    ("Compiled: on two cores, against eager", by_turn("compiled, two cores", "eager, two cores")),
    (
        "Recording, against eager's whole step",
        lambda runs: runs["xla"]["trace_ms"] / runs["eager"]["step_ms"],
    ),
    ("First three steps, against eager's", ratio("xla", "eager", "warmup_s")),
    ("Compiled: first three steps, against JAX's", ratio("compiled", "jax", "warmup_s")),
    ("Peak memory, against eager", ratio("xla", "eager", "peak_rss_mb")),
    ("Compiled: peak memory, against eager", ratio("compiled", "eager", "peak_rss_mb")),
]


def median(rounds: list[Round], figure: Figure) -> float | None:
    """None if an engine has no such workload."""
    try:
        return statistics.median(map(figure, rounds))
    except KeyError:
        return None


def field_of(engine: str, field: str) -> Figure:
    return lambda runs: runs[engine][field]


def cell(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *(row for row in rows if any(row[1:]))]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def step_tables(groups: Groups, among: Sequence[str]) -> list[str]:
    names = [name for name in among if name in groups]
    if not names:
        return []

    def row(figure: Figure, digits: int) -> list[str]:
        return [cell(median(groups[name], figure), digits) for name in names]

    ratios = ([title, *row(figure, 2)] for title, figure in RATIOS)
    times = ([engine, *row(field_of(engine, "step_ms"), 1)] for engine in groups[names[0]][0])
    return [table(["Ratio", *names], ratios), table(["Step, ms", *names], times)]


def library_table(rounds: list[Round]) -> str:
    fields = {"First step": "first_step_ratio", "Later steps": "steady", "Whole run": "whole"}

    def row(job: str) -> list[str]:
        figures = (field_of(f"{job}, {tier}", each) for tier in TIERS for each in fields.values())
        return [job, *(cell(median(rounds, figure), 2) for figure in figures)]

    jobs = dict.fromkeys(name.partition(",")[0] for name in rounds[0])
    header = ["Against eager", *fields, *(f"Compiled: {title.lower()}" for title in fields)]
    return table(header, map(row, jobs))


def collectives_table(rounds: list[Round]) -> str:
    def row(name: str) -> list[str]:
        times = [cell(median(rounds, field_of(each, name)), 1) for each in ("xla", "gloo", "mpi")]
        return [name, *times, cell(median(rounds, ratio("gloo", "xla", name)), 1)]

    header = ["Two ranks, µs", "Lockstep", "gloo", "Open MPI", "Times faster than gloo"]
    return table(header, map(row, rounds[0]["xla"]))


def others_table(groups: Groups) -> str:
    def import_share(runs: Round) -> float:
        return runs["xla"]["import_engine_s"] / runs["xla"]["import_torch_s"]

    figures: list[tuple[str, str, Figure, int]] = [
        ("bf16", "gpt under bf16 autocast, ms", field_of("xla", "step_ms"), 0),
        ("bf16", "The same, against eager", ratio("xla", "eager", "step_ms"), 2),
        ("start-up", "`import torch_xla`, against `import torch`", import_share, 2),
        ("start-up", "mlp's first three steps, compiled, s", field_of("cold", "warmup_s"), 1),
        ("start-up", "The same with a warm disk cache, s", field_of("warm", "warmup_s"), 1),
        ("start-up", "Compiles with a warm disk cache", field_of("warm", "compiles"), 0),
    ]
    rows = (
        [title, cell(median(groups[group], figure), digits)]
        for group, title, figure, digits in figures
        if group in groups
    )
    return table(["Figure", "Value"], rows)


def tables(groups: Groups) -> str:
    parts = step_tables(groups, WORKLOADS) + step_tables(groups, STEADY_JOBS)
    if "library" in groups:
        parts.append(library_table(groups["library"]))
    if "collectives" in groups:
        parts.append(collectives_table(groups["collectives"]))
    return "\n".join([*parts, others_table(groups)])


def chart(groups: Groups) -> str:
    """Bars of each engine's step time, as a share of eager's."""
    panels = {"One rank": "", "Two ranks": ", two ranks"}
    engines = {"eager": "eager", "tuned": "tuned eager", "inductor": "Inductor", "jax": "JAX"}
    engines["xla"] = "Lockstep"
    unit, longest, shapes = 170, 1.4, []

    def text(x: float, y: float, words: str, style: str = "") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y}" {style}>{words}</text>')

    for left, (title, suffix) in zip((150, 530), panels.items(), strict=True):
        text(left, 22, f"{title}: step time against eager", 'font-weight="bold"')
        for index, name in enumerate(each for each in WORKLOADS if each in groups):
            y = 38 + 100 * index
            text(left - 140, y + 11, name, 'font-weight="bold"')
            for engine, label in engines.items():
                share = median(groups[name], by_turn(engine + suffix, f"eager{suffix}"))
                if share is None:
                    continue
                width = unit * min(share, longest)
                colour = "#1f6fb5" if engine == "xla" else "#b4b9bf"
                shapes.append(
                    f'<rect x="{left}" y="{y}" width="{width:.0f}" height="13" fill="{colour}"/>'
                )
                text(left - 6, y + 11, label, 'text-anchor="end"')
                text(left + width + 5, y + 11, f"{share:.2f}" + " (cut off)" * (share > longest))
                y += 17
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="800" height="435" '
        'font-family="sans-serif" font-size="12">\n<rect width="800" height="435" fill="white"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
