"""What a program is made of. Each step takes three matrices of one shape and a number, and returns
something that broadcasts to that shape."""

import torch
import torch.nn.functional as F


def _few_rows(x):
    """An index that repeats, so that sums by it are long."""
    return torch.arange(len(x), device=x.device) % 2 * (len(x) - 1)


def _few_columns(x):
    return _few_rows(x.T).expand(x.shape)


def _written_through_a_view(a, b, _c, n):
    whole = a.to(torch.result_type(a, b), copy=True)
    row = whole[0]
    whole.T[::2] = b.T[::2]
    row.mul_(n)
    return whole


def _updated_by_its_alias(a, b, _c, _n):
    whole = a.clone()
    alias = whole.view(-1) if whole.is_contiguous() else whole.T
    alias.add_(alias)
    whole[:, -1:].sub_(b[:, :1])
    return whole


def _changed_after_use(a, b, _c, _n):
    kept = a.clone()
    before = kept - b
    kept.detach().zero_()
    return before + kept


# IEEE 754 fixes every bit of these, and of their gradients.
EXACT = {
    "add": lambda a, b, c, n: a + b,
    "sub": lambda a, b, c, n: a - b,
    "mul": lambda a, b, c, n: a * b,
    "div": lambda a, b, c, n: a / b,
    "add a number": lambda a, b, c, n: a + n,
    "take from a number": lambda a, b, c, n: n - a,
    "scale": lambda a, b, c, n: a * n,
    "divide by a number": lambda a, b, c, n: a / n,
    "divide twice": lambda a, b, c, n: a / b / c,
    "divide by a quotient": lambda a, b, c, n: a / (b / c),
    "multiply and add": lambda a, b, c, n: a * b + c,
    "divide by ones": lambda a, b, c, n: a / (torch.ones_like(a) * 3),
    "add zeros": lambda a, b, c, n: (a + torch.zeros_like(a)) * b,
    "times zeros": lambda a, b, c, n: a * torch.zeros_like(a),
    "take from itself": lambda a, b, c, n: a - a,
    # Adding 0 settles the sign of a zero, which a tie leaves open.
    "above the least": lambda a, b, c, n: a - (a.detach().min() + 0),
    "below the greatest": lambda a, b, c, n: a - (a.detach().amax(1, keepdim=True) + 0),
    "neg": lambda a, b, c, n: -a,
    "abs": lambda a, b, c, n: a.abs(),
    "relu": lambda a, b, c, n: a.relu(),
    "maximum": lambda a, b, c, n: torch.maximum(a, b),
    "where": lambda a, b, c, n: torch.where(a > b, b, c),
    "where with a number": lambda a, b, c, n: torch.where(a > b, c, n),
    "compare with a number": lambda a, b, c, n: b * (a < n),
    "masked_fill": lambda a, b, c, n: a.masked_fill(b <= c, n),
    "clamp below": lambda a, b, c, n: a.clamp(min=n),
    "clamp above": lambda a, b, c, n: a.clamp_max(n),
    "clamp": lambda a, b, c, n: a.clamp(-n, n),
    "floor": lambda a, b, c, n: a.floor(),
    "round": lambda a, b, c, n: a.round(),
    "sign": lambda a, b, c, n: a.sign(),
    # By way of float32 in the gradient too, as the device takes float64 to 16 bits.
    "narrow and widen": lambda a, b, c, n: (
        a.float().bfloat16().float().to(a.dtype) if a.is_floating_point() else a
    ),
    "flip": lambda a, b, c, n: a.flip(1),
    "roll": lambda a, b, c, n: a.roll(1, 0),
    "pad": lambda a, b, c, n: F.pad(a[:, 1:], (0, 1), value=n),
    "join": lambda a, b, c, n: torch.cat([a[:1], b[1:]]),
    "transpose": lambda a, b, c, n: a.T.reshape(a.shape),
    "tril": lambda a, b, c, n: a.tril(),
    "write through a view": _written_through_a_view,
    "update by an alias": _updated_by_its_alias,
    "change after use": _changed_after_use,
}

_FUNCTIONS = """sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p sin cos tan tanh
sinh cosh asin acos atan asinh acosh atanh erf erfc sigmoid logit frac trunc nan_to_num sinc"""
_ACTIVATIONS = """gelu silu elu selu celu mish softplus softsign logsigmoid hardswish hardsigmoid
hardtanh leaky_relu tanhshrink softshrink normalize"""
_PAIRS = "pow atan2 hypot fmod remainder floor_divide logaddexp xlogy copysign fmax"
_REDUCTIONS = "sum mean prod var std amax amin logsumexp nansum"
_SCANS = "cumsum cumprod logcumsumexp softmax log_softmax"
_LOSSES = "mse_loss l1_loss smooth_l1_loss binary_cross_entropy_with_logits soft_margin_loss"


def _for_each(names, module, call):
    def step_of(function):
        return lambda a, b, c, n: call(function, a, b, n)

    return {f"{name} {call.__name__}": step_of(getattr(module, name)) for name in names.split()}


def of_one(function, a, _b, _n):
    return function(a)


def of_two(function, a, b, _n):
    return function(a, b)


def with_a_number(function, a, _b, n):
    return function(a, n)


def over_rows(function, a, _b, _n):
    return function(a, 1, keepdim=True)


def over_columns(function, a, _b, _n):
    return function(a, 0, keepdim=True)


def along_rows(function, a, _b, _n):
    return function(a, 1)


ROUNDED = {
    **_for_each(_FUNCTIONS, torch, of_one),
    **_for_each(_ACTIVATIONS, F, of_one),
    **_for_each(_PAIRS, torch, of_two),
    **_for_each("pow fmod remainder floor_divide", torch, with_a_number),
    **_for_each(_REDUCTIONS, torch, over_rows),
    **_for_each(_REDUCTIONS, torch, over_columns),
    **_for_each(_SCANS, torch, along_rows),
    **_for_each(_LOSSES, F, of_two),
    "add with alpha": lambda a, b, c, n: a.add(b, alpha=n),
    "addcmul": lambda a, b, c, n: a.addcmul(b, c, value=n),
    "addcdiv": lambda a, b, c, n: a.addcdiv(b, c, value=n),
    "lerp": lambda a, b, c, n: a.lerp(b, n),
    "threshold": lambda a, b, c, n: F.threshold(a, n, -n),
    "gelu by tanh": lambda a, b, c, n: F.gelu(a, approximate="tanh"),
    "norm": lambda a, b, c, n: a.norm(dim=1, keepdim=True),
    "norm of order 3": lambda a, b, c, n: a.norm(3),
    "sum of all": lambda a, b, c, n: a.sum(),
    "mean of all": lambda a, b, c, n: a.mean(),
    "softmax along columns": lambda a, b, c, n: a.softmax(0),
    "masked softmax": lambda a, b, c, n: (a * n).masked_fill(b > c, -1e4).softmax(1),
    "cross_entropy": lambda a, b, c, n: F.cross_entropy(a, b.argmax(1), label_smoothing=0.1),
    "layer_norm": lambda a, b, c, n: F.layer_norm(a, a.shape[1:], b[0], c[0]),
    "rms_norm": lambda a, b, c, n: F.rms_norm(a, a.shape[1:], b[0]),
    "batch_norm": lambda a, b, c, n: F.batch_norm(a, None, None, b[0], c[0], training=True),
    "group_norm of rows": lambda a, b, c, n: F.group_norm(a[None], 1, b[:, 0], c[:, 0])[0],
    "group_norm": lambda a, b, c, n: F.group_norm(a[:, None], 1)[:, 0],
    "cosine_similarity": lambda a, b, c, n: F.cosine_similarity(a, b)[:, None],
    "dot": lambda a, b, c, n: a.flatten().dot(b.flatten()),
    "mv": lambda a, b, c, n: (a @ b[0])[:, None],
    "vector by matrix": lambda a, b, c, n: a[:, 0] @ b,
    "mm": lambda a, b, c, n: (a[:5] @ b[:5].T).amax(),
    "linear": lambda a, b, c, n: F.linear(a, b[:4], c[:4, 0]).amax(1, keepdim=True),
    "depthwise": lambda a, b, c, n: F.conv1d(a, b[:, None, :3], padding="same", groups=len(a)),
    "conv1d": lambda a, b, c, n: F.conv1d(a[:, None], b[None, :1, :3], padding="same")[:, 0],
    "avg_pool1d": lambda a, b, c, n: F.adaptive_avg_pool1d(a, 1),
    "max_pool1d": lambda a, b, c, n: F.max_pool1d(a, 3, 1, 1),
    "interpolate": lambda a, b, c, n: F.interpolate(a[None, :, :2], a.shape[1], mode="linear")[0],
    "index_select": lambda a, b, c, n: a.index_select(0, _few_rows(a)),
    "index": lambda a, b, c, n: a[_few_rows(a)],
    "embedding": lambda a, b, c, n: F.embedding(_few_rows(a), a),
    "gather": lambda a, b, c, n: a.gather(1, _few_columns(a)),
    "index_add": lambda a, b, c, n: a.index_add(0, _few_rows(a), b, alpha=n),
    "index_put": lambda a, b, c, n: a.index_put((_few_rows(a),), b, accumulate=True),
    "scatter_add": lambda a, b, c, n: a.scatter_add(1, _few_columns(a), b),
    "scatter mean": lambda a, b, c, n: a.scatter_reduce(1, _few_columns(a), b, "mean"),
    "sort": lambda a, b, c, n: a.sort(stable=True).values,
    "max": lambda a, b, c, n: a.max(1, keepdim=True).values,
    "cummax": lambda a, b, c, n: a.cummax(1).values,
}


def _never_falls(x):
    totals = x.abs().cumsum(1)
    return totals[:, 1:] >= totals[:, :-1]


# Each must hold on the device wherever it holds in eager.
IDENTITIES = {
    "nothing is below the least": lambda x: x - x.min() >= 0,
    "the greatest is an element": lambda x: (x == x.amax(1, keepdim=True)).any(1),
    "a sum of sizes never falls": _never_falls,
    "a number over itself is 1": lambda x: x / x == 1,
    "the mean of ones is 1": lambda x: (x == x).float().mean(1) == 1,
    "equal numbers have no variance": lambda x: x[:, :1].expand_as(x).std(1, correction=0) == 0,
    "no variance is negative": lambda x: ~(x.var(1, correction=0) < 0),
    "no share is above 1": lambda x: ~(x.softmax(1) > 1),
    "no log of a share is above 0": lambda x: ~(x.log_softmax(1) > 0),
    "tanh and sigmoid stay within 1": lambda x: (x.tanh().abs() <= 1) & (x.sigmoid() <= 1),
}
