"""Turns the results of compare.py into Markdown tables and a chart."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence

from harness import Result

# One round's results, by engine.
Round = dict[str, Result]
Groups = dict[str, list[Round]]
Figure = Callable[[Round], float]

WORKLOADS = ("mlp", "gpt", "resnet", "moco")


def ratio(ours: str, peer: str, field: str) -> Figure:
    return lambda runs: runs[ours][field] / runs[peer][field]


def by_turn(ours: str, peer: str) -> Figure:
    """The median ratio of step times within a turn."""

    def figure(runs: Round) -> float:
        turns = zip(runs[ours]["turn_step_ms"], runs[peer]["turn_step_ms"], strict=True)
        return statistics.median(a / b for a, b in turns)

    return figure


def against_compilers(runs: Round) -> float:
    return max(by_turn("xla", peer)(runs) for peer in ("inductor", "jax") if peer in runs)


# A title, the most that the figure should be, and the figure.
RATIOS: list[tuple[str, float | None, Figure]] = [
    ("Two ranks, against eager DDP on gloo", 0.75, by_turn("xla, two ranks", "eager, two ranks")),
    ("Two ranks, against tuned DDP", None, by_turn("xla, two ranks", "tuned, two ranks")),
    ("One rank, against eager", 0.9, by_turn("xla", "eager")),
    ("One rank, against tuned eager", None, by_turn("xla", "tuned")),
    ("One rank, against the faster of Inductor and JAX", 1, against_compilers),
    ("One rank on two cores, against eager", 1, by_turn("xla, two cores", "eager, two cores")),
    (
        "Recording, against eager's whole step",
        0.4,
        lambda runs: runs["xla"]["trace_ms"] / runs["eager"]["step_ms"],
    ),
    ("First three steps, against JAX's", 1, ratio("xla", "jax", "warmup_s")),
    ("Peak memory, against eager", 1.25, ratio("xla", "eager", "peak_rss_mb")),
]

# How many times faster than gloo each should be.
COLLECTIVES = {
    "all_reduce_4B": 8,
    "all_reduce_1MB": 10,
    "all_reduce_25MB": 5,
    "all_reduce_100MB": 5,
    "all_gather_1MB": None,
    "rendezvous_64B": 50,
    "barrier": None,
}


def median(rounds: list[Round], figure: Figure) -> float | None:
    """None if an engine has no such workload."""
    try:
        return statistics.median(map(figure, rounds))
    except KeyError:
        return None


def field_of(engine: str, field: str) -> Figure:
    return lambda runs: runs[engine][field]


def cell(value: float | None, digits: int, misses: Callable[[float], bool] | None = None) -> str:
    if value is None:
        return ""
    text = f"{value:,.{digits}f}"
    return f"**{text}**" if misses and misses(value) else text


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def step_tables(groups: Groups) -> list[str]:
    names = [name for name in WORKLOADS if name in groups]

    def row(figure: Figure, digits: int, most: float | None = None) -> list[str]:
        misses = (lambda value: value > most) if most else None
        return [cell(median(groups[name], figure), digits, misses) for name in names]

    ratios = ([title, cell(most, 2), *row(figure, 2, most)] for title, most, figure in RATIOS)
    times = ([engine, *row(field_of(engine, "step_ms"), 1)] for engine in groups[names[0]][0])
    return [table(["Ratio", "Target", *names], ratios), table(["Step, ms", *names], times)]


def collectives_table(rounds: list[Round]) -> str:
    def row(name: str, least: int | None) -> list[str]:
        times = [cell(median(rounds, field_of(each, name)), 1) for each in ("xla", "gloo", "mpi")]
        gain = median(rounds, ratio("gloo", "xla", name))
        misses = (lambda value: value < least) if least else None
        return [name, *times, cell(gain, 1, misses), cell(least, 0)]

    header = ["Two ranks, µs", "Lockstep", "gloo", "Open MPI", "Times faster than gloo", "Target"]
    return table(header, (row(*each) for each in COLLECTIVES.items()))


def others_table(groups: Groups) -> str:
    def import_share(runs: Round) -> float:
        return runs["xla"]["import_engine_s"] / runs["xla"]["import_torch_s"]

    figures: list[tuple[str, str, Figure, int]] = [
        ("bf16", "gpt under bf16 autocast, ms", field_of("xla", "step_ms"), 0),
        ("bf16", "The same, against eager", ratio("xla", "eager", "step_ms"), 2),
        ("start-up", "`import torch_xla`, against `import torch`", import_share, 2),
        ("start-up", "mlp's first three steps, cold cache, s", field_of("cold", "warmup_s"), 1),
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
    parts = step_tables(groups) if groups.keys() & set(WORKLOADS) else []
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
