"""collective x dtype x reduce op x world size x subgroup x tensor form, against gloo.

Inputs are small integers, so every dtype gives exact results and gloo can answer in int64.
"""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import ranks
import torch_xla

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64]
ORDERED = [*FLOATS, *INTEGERS, torch.bool]
OPS = {
    "SUM": DTYPES,
    "AVG": [*FLOATS, *INTEGERS],
    **dict.fromkeys(["PRODUCT", "MIN", "MAX"], ORDERED),
    **dict.fromkeys(["BAND", "BOR", "BXOR"], (*INTEGERS, torch.bool)),
}
# The last is larger than the staging area.
FORMS = {"odd": (3, 7), "empty": (0, 7), "scalar": (), "strided": (3, 7), "large": (3, 50_001)}


class Case:
    def __init__(self, group, device, dtype, form, op, is_oracle=False):
        self.group, self.size, self.rank = group, group.size(), group.rank()
        self.device, self.form, self.is_oracle = device, form, is_oracle
        self.top = 2 if dtype == torch.bool else 4
        self.dtype = torch.int64 if is_oracle else dtype
        self.op = ReduceOp.SUM if is_oracle and op == "AVG" else getattr(ReduceOp, op)
        self.root = dist.get_global_rank(group, self.size - 1)
        self.is_root = self.rank == self.size - 1
        self.numbers = torch.Generator().manual_seed(dist.get_rank())

    def block(self, *leading):
        tensor = torch.randint(self.top, (*leading, *FORMS[self.form]), generator=self.numbers)
        if self.form == "strided" and not self.is_oracle:
            spaced = torch.zeros(*tensor.mT.shape, 2, dtype=self.dtype).to(self.device)
            return spaced[..., 1].mT.copy_(tensor)
        return tensor.to(self.device, self.dtype)

    def blocks(self):
        return [self.block() for _ in range(self.size)]


def all_reduce(case):
    dist.all_reduce(tensor := case.block(), case.op, case.group)
    return [tensor]


def all_reduce_coalesced(case):
    tensors = [case.block(), case.block(2)]
    with dist._coalescing_manager(case.group):
        for tensor in tensors:
            dist.all_reduce(tensor, case.op, case.group)
    return tensors


def reduce(case):
    dist.reduce(tensor := case.block(), case.root, case.op, case.group)
    return [tensor] if case.is_root else []


def reduce_scatter(case):
    output, inputs = case.block(), case.blocks()
    if case.is_oracle:
        dist.all_reduce(stacked := torch.stack(inputs), case.op, case.group)
        return [stacked[case.rank]]
    dist.reduce_scatter(output, inputs, case.op, case.group)
    return [output]


def reduce_scatter_single(case):
    output, stacked = case.block(1), case.block(case.size)
    dist.reduce_scatter_single(output, stacked, case.op, case.group)
    return [output]


def broadcast(case):
    dist.broadcast(tensor := case.block(), case.root, case.group)
    return [tensor]


def all_gather(case):
    dist.all_gather(outputs := case.blocks(), case.block(), case.group)
    return outputs


def all_gather_single(case):
    dist.all_gather_single(output := case.block(case.size), case.block(1), case.group)
    return [output]


def gather(case):
    outputs = case.blocks()
    dist.gather(case.block(), outputs if case.is_root else None, case.root, case.group)
    return outputs


def scatter(case):
    output, inputs = case.block(), case.blocks()
    dist.scatter(output, inputs if case.is_root else None, case.root, case.group)
    return [output]


def all_to_all(case):
    dist.all_to_all(outputs := case.blocks(), case.blocks(), case.group)
    return outputs


def all_to_all_uneven(case):
    sent = [(case.rank + 2 * peer) % 3 for peer in range(case.size)]
    received = [(peer + 2 * case.rank) % 3 for peer in range(case.size)]
    output = case.block(sum(received))
    dist.all_to_all_single(output, case.block(sum(sent)), received, sent, case.group)
    return [output]


def ring(case):
    output, message = case.block(), case.block()
    if case.size > 1:
        before, after = ((case.rank + step) % case.size for step in (-1, 1))
        steps = [
            dist.P2POp(dist.irecv, output, group=case.group, group_peer=before),
            dist.P2POp(dist.isend, message, group=case.group, group_peer=after),
        ]
        for work in dist.batch_isend_irecv(steps):
            work.wait()
    return [output, message]


REDUCING = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_single]
MOVING = [
    broadcast,
    all_gather,
    all_gather_single,
    gather,
    scatter,
    all_to_all,
    all_to_all_uneven,
    ring,
]


def rows_of(collective):
    ops = OPS if collective in REDUCING else {"SUM": DTYPES}
    yield from ((dtype, "odd", op) for op, dtypes in ops.items() for dtype in dtypes)
    yield from ((torch.float32, form, "SUM") for form in FORMS if form != "odd")


def check_table(rank, memberships):
    checked = 0
    for members, collective in itertools.product(memberships, REDUCING + MOVING):
        ours, gloo = dist.new_group(members), dist.new_group(members, backend="gloo")
        if rank not in members:
            continue
        rows = list(rows_of(collective))
        results = {
            device: [collective(Case(ours, device, *row)) for row in rows]
            for device in ("cpu", "xla")
        }
        torch_xla.sync()
        for index, (dtype, form, op) in enumerate(rows):
            expected = collective(Case(gloo, "cpu", dtype, form, op, is_oracle=True))
            if op == "AVG":
                expected = [total.double() / len(members) for total in expected]
            for device, outputs in results.items():
                torch.testing.assert_close(
                    [output.cpu() for output in outputs[index]],
                    [each.to(dtype) for each in expected],
                    rtol=0,
                    atol=0,
                    msg=f"{collective.__name__} {op} {dtype} {form} on {device} among {members}",
                )
                checked += 1
        dist.destroy_process_group(gloo)
    return checked


@pytest.mark.parametrize(
    ("world_size", "memberships"),
    [(1, [[0]]), (2, [[0, 1]]), (3, [[0, 1, 2]]), (4, [[0, 1, 2, 3]]), (4, [[0, 1, 3], [1, 2]])],
    ids=["1", "2", "3", "4", "subgroups"],
)
def test_against_gloo(world_size, memberships):
    assert min(ranks.run(check_table, world_size, memberships)) > 800
