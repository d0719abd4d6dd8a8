"""Progress lines and TensorBoard summaries for training scripts."""

import datetime
from collections.abc import Mapping
from typing import Any

from torch_xla import runtime
from torch_xla._compatibility import absent
from torch_xla.debug import metrics

__getattr__ = absent.refusing(__name__, {"mp_test": "Use torch_xla.launch."})


def now(format: str = "%H:%M:%S") -> str:
    return datetime.datetime.now().strftime(format)


def get_summary_writer(logdir: str | None) -> Any:
    """None without a folder. With one, it needs the `tensorboard` package."""
    if not logdir:
        return None
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(logdir)


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    if summary_writer is None:
        return
    numbers = dict(dict_to_write or {})
    if write_xla_metrics:
        numbers |= {name: metrics.counter_value(name) for name in metrics.counter_names()}
        for name in metrics.metric_names():
            count, nanoseconds, _ = metrics.metric_data(name) or (0, 0, ())
            numbers |= {f"{name}/count": count, f"{name}/seconds": nanoseconds / 1e9}
    for name, number in numbers.items():
        summary_writer.add_scalar(name, float(number), global_step)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer is not None:
        summary_writer.flush()
        summary_writer.close()


def _print_update(
    phase: str, device: object, epoch: int | None, step: int | None, figures: str | None
) -> None:
    fields = [
        f"| {phase} Device={device}/{runtime.global_ordinal()}",
        *(
            f"{name}={value}"
            for name, value in (("Epoch", epoch), ("Step", step))
            if value is not None
        ),
        figures,
        f"Time={now()}",
    ]
    print(*filter(None, fields), flush=True)


def print_test_update(
    device: object, accuracy: Any, epoch: int | None = None, step: int | None = None
) -> None:
    figures = None if accuracy is None else f"Accuracy={float(accuracy):.2f}"
    _print_update("Test", device, epoch, step, figures)


def print_training_update(
    device: object,
    step: int,
    loss: Any,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    figures = f"Loss={float(loss):.5f} Rate={rate:.2f} GlobalRate={global_rate:.2f}"
    _print_update("Training", device, epoch, step, figures)
    rates = {"examples/sec": rate, "average_examples/sec": global_rate}
    write_to_summary(summary_writer, step, rates)
