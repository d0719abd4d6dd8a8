"""Counters and timings of this process. Times are in nanoseconds."""

from collections.abc import Iterable

from torch_xla._extension import _C

_SHORT_COUNTERS = ("CachedCompile", "MarkStep")
_SHORT_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")


def counter_names() -> list[str]:
    return list(_C.counters())


def counter_value(name: str) -> int | None:
    return _C.counters().get(name)


def metric_names() -> list[str]:
    return _C.metric_names()


def metric_data(name: str) -> tuple[int, float, tuple[tuple[float, float], ...]] | None:
    """The number of samples, their sum, and the latest ones as (time, value)."""
    return _C.metric_data(name)


def executed_fallback_ops() -> list[str]:
    """The ops that ran on the CPU for want of a lowering. Each has a counter of its name."""
    return [name for name in _C.counters() if "::" in name]


def clear_counters() -> None:
    _C.clear_counters()


def clear_metrics() -> None:
    _C.clear_metrics()


def clear_all() -> None:
    clear_counters()
    clear_metrics()


def metrics_report() -> str:
    return _report(counter_names(), metric_names())


def short_metrics_report(
    counter_names: Iterable[str] | None = None, metric_names: Iterable[str] | None = None
) -> str:
    """The named entries; by default compiles, runs, transfers and fallbacks."""
    return _report(
        counter_names or [*_SHORT_COUNTERS, *executed_fallback_ops()],
        metric_names or _SHORT_METRICS,
    )


def _report(counters: Iterable[str], metrics: Iterable[str]) -> str:
    lines = []
    for name in metrics:
        if data := metric_data(name):
            count, total, samples = data
            recent = sorted(value for _, value in samples)
            lines += [
                f"Metric: {name}",
                f"  TotalSamples: {count}",
                f"  Accumulator: {total / 1e6:.3f}ms",
                f"  Median: {recent[len(recent) // 2] / 1e6:.3f}ms; max: {recent[-1] / 1e6:.3f}ms",
            ]
    for name in counters:
        if (value := counter_value(name)) is not None:
            lines += [f"Counter: {name}", f"  Value: {value}"]
    return "".join(f"{line}\n" for line in lines)
