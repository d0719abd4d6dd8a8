"""`ctc_loss` with its lengths on the device.

PyTorch's composite reads them on the host, which would cut the step and compile it again for each
set of lengths. The size of what ATen saves for the gradient depends on those lengths too. So the
gradient of each sample's loss is computed at once, and is saved in its place.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_xla._rules import library, loops
from torch_xla._rules.registry import checked, kernel, rule


def _lengths(given: Tensor | Sequence[int], name: str, scores: Tensor) -> Tensor:
    lengths = torch.as_tensor(given)
    if lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise RuntimeError(f"ctc_loss: {name} must be integral, but is {lengths.dtype}")
    if lengths.numel() != scores.shape[1]:
        raise RuntimeError(
            f"ctc_loss: {name} must be of size batch_size, {scores.shape[1]}, but has "
            f"{lengths.numel()} elements"
        )
    return lengths.to(scores.device, torch.int64).flatten()


@kernel("ctc_loss.Tensor", "ctc_loss.IntList", above_autograd=True)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    scores = log_probs.unsqueeze(1) if log_probs.dim() == 2 else log_probs
    if scores.dim() != 3 or targets.dim() not in (1, 2):
        raise RuntimeError(
            "ctc_loss: log_probs must have 2 or 3 dims and targets 1 or 2, but their shapes are "
            f"{list(log_probs.shape)} and {list(targets.shape)}"
        )
    frames = _lengths(input_lengths, "input_lengths", scores)
    letters = _lengths(target_lengths, "target_lengths", scores)
    labels = targets.to(scores.device, torch.int64)
    fits = letters.sum() == len(labels) if labels.dim() == 1 else letters <= labels.shape[1]
    is_valid = (frames >= 0) & (frames <= len(scores)) & (letters >= 0) & fits
    message = "ctc_loss: input_lengths and target_lengths must fit log_probs and targets"
    frames, letters = (checked(each, is_valid, message) for each in (frames, letters))
    is_class = (labels >= 0) & (labels < scores.shape[2])
    if labels.dim() == 2:
        is_class |= torch.arange(labels.shape[1], device=labels.device) >= letters[:, None]
    labels = checked(labels, is_class, "ctc_loss: a target is not one of the classes")

    losses: Tensor = torch._ctc_loss(scores, labels, frames, letters, blank, zero_infinity)[0]
    if zero_infinity:
        losses = losses.masked_fill(losses == torch.inf, 0)
    if reduction == 0:
        return losses.squeeze(0) if log_probs.dim() == 2 else losses
    return (losses / letters.clamp(min=1)).mean() if reduction == 1 else losses.sum()


def _is_lowerable(scores: Tensor, integers: Sequence[Tensor], blank: int) -> bool:
    """The loss and its gradient must both be declined, or neither."""
    return (
        scores.dim() == 3
        and scores.numel() > 0
        and 0 <= blank < scores.size(2)
        and scores.dtype in (torch.float32, torch.float64)
        and all(
            x.device == scores.device and x.numel() > 0 and x.dtype == torch.int64 for x in integers
        )
    )


@rule("_ctc_loss.Tensor")
def loss_and_gradient(scores: Tensor, *rest: Any) -> Sequence[Tensor] | None:
    if not _is_lowerable(scores, rest[:3], rest[3]):
        return None
    if not library.exists():
        return _by_loops(scores, *rest)
    outputs = [scores.new_empty(scores.size(1)), scores.new_empty(scores.shape)]
    return library.call("lockstep::_ctc_loss_and_gradient", outputs, scores, *rest)


@rule("_ctc_loss_backward.Tensor")
def scale_gradient(grad: Tensor, scores: Tensor, *rest: Any) -> Tensor | None:
    *integers, _, gradient, blank, _ = rest
    return gradient * grad[:, None] if _is_lowerable(scores, integers, blank) else None


def _states(labels: Tensor, letters: Tensor, blank: int, most_frames: int) -> Tensor:
    """For each sample, its letters with blanks around them. More than the frames cannot be said."""
    places = torch.arange(min(labels.size(-1), most_frames), device=labels.device)
    if labels.dim() == 1:
        starts = letters.cumsum(0) - letters
        labels = labels[(starts[:, None] + places).clamp(max=len(labels) - 1)]
    used = torch.where(places < letters[:, None], labels[:, : len(places)], blank)
    pairs = torch.stack([torch.full_like(used, blank), used], 2)
    return F.pad(pairs.flatten(1), (0, 1), value=blank)


def _shifted(x: Tensor, by: int) -> Tensor:
    return F.pad(x, (by, -by), value=-torch.inf)


def _by_loops(
    scores: Tensor, labels: Tensor, frames: Tensor, letters: Tensor, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    """The forward-backward algorithm, in logarithms."""
    count = len(scores)
    states = _states(labels, letters, blank, count)
    places = torch.arange(states.size(1), device=scores.device)
    emitted = scores.gather(2, states.expand(count, -1, -1))

    def only(is_possible: Tensor) -> Tensor:
        return scores.new_zeros(states.shape).masked_fill(~is_possible, -torch.inf)

    # A blank between two letters may be left out unless they are the same.
    skips = only((states != states.roll(2, 1)) & (places % 2 == 1))
    ends = only((places == 2 * letters[:, None]) | (places == 2 * letters[:, None] - 1))

    def onwards(frame: Tensor, last: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        ways = torch.stack([last, _shifted(last, 1), _shifted(last, 2) + skips]).logsumexp(0)
        now = ways + emitted.index_select(0, frame[None])[0]
        now = torch.where(frame < frames[:, None], now, last)
        return now, kept.index_copy(0, frame[None], now[None])

    def backwards(done: Tensor, now: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        frame = count - 1 - done
        said = now + emitted.index_select(0, frame[None])[0]
        ways = torch.stack([said, _shifted(said, -1), _shifted(said + skips, -2)]).logsumexp(0)
        before = torch.where(frame < frames[:, None], ways, now)
        return before, kept.index_copy(0, frame[None], now[None])

    last, up_to = loops.repeat(count, onwards, only(places == 0), torch.zeros_like(emitted))
    _, after = loops.repeat(count, backwards, ends, torch.zeros_like(emitted))
    losses = -(last + ends).logsumexp(1)

    visits = (up_to + after + losses[:, None]).exp()
    gradient = scores.exp().scatter_add(2, states.expand(count, -1, -1), -visits)
    is_impossible = (losses == torch.inf)[:, None]
    gradient = gradient.masked_fill(is_impossible, 0 if zero_infinity else torch.nan)
    is_heard = torch.arange(count, device=scores.device)[:, None] < frames
    return losses, torch.where(is_heard[..., None], gradient, 0).contiguous()
