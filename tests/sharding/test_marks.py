"""Where marked tensors lie, by arithmetic, and what keeps them there."""

import copy

import pytest
import torch
import torch.distributed as dist

import ranks
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from meshes import in_spmd_mode, mesh, shard_shapes, sharded
from models import assert_close, executions, randn
from torch_xla._XLAC import _get_xla_sharding_spec as spec_of
from torch_xla.distributed.spmd.debugging import visualize_tensor_sharding
from torch_xla.experimental.scan import scan


@in_spmd_mode
def test_the_devices_are_one():
    counts = xr.world_size(), torch_xla.device_count(), xr.global_runtime_device_count()
    assert (xr.is_spmd(), counts) == (True, (1, 1, 4))
    x = sharded(randn(4, 2), mesh(a=4), "a", None)
    assert_close([xm.all_reduce("sum", x), xm.all_gather(x)], [randn(4, 2)] * 2)
    assert xm.mesh_reduce("tag", 3, sum) == 3
    with pytest.raises(RuntimeError, match="launch cannot be used in SPMD mode"):
        torch_xla.launch(print)
    with pytest.raises(RuntimeError, match="xla backend cannot be used in SPMD mode"):
        dist.init_process_group("xla", init_method="xla://")


def switch_too_late():
    x = torch.ones(1).to("xla")
    with pytest.raises(RuntimeError, match="needs SPMD mode"):
        xs.mark_sharding(x, xs.Mesh([0], (1,)), (0,))
    with pytest.raises(RuntimeError, match="before the xla device is first used"):
        xr.use_spmd()


def one_device():
    xr.use_spmd()
    return (sharded(torch.ones(3), xs.get_1d_mesh("a"), "a") * 2).tolist()


def test_the_mode_is_chosen_before_the_start():
    ranks.in_process(switch_too_late)
    assert ranks.in_process(one_device) == [2, 2, 2]
    with pytest.raises(RuntimeError, match="cannot span 2 processes on the CPU"):
        ranks.in_process(one_device, RANK=0, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=1)


@in_spmd_mode
def test_each_device_holds_its_padded_block():
    grid, whole = mesh((3, 1, 2, 0), a=2, b=2), randn(5, 3)
    # For each spec, its text, and the first row and column of devices 0 to 3.
    for spec, text, corners in [
        (("a", "b"), "{devices=[2,2]3,1,2,0}", [(3, 2), (0, 2), (3, 0), (0, 0)]),
        (
            (None, 1),
            "{devices=[1,2,2]2,3,0,1 last_tile_dim_replicate}",
            [(0, 2)] * 2 + [(0, 0)] * 2,
        ),
        ((("b", "a"), None), "{devices=[4,1]3,2,1,0}", [(5, 0), (4, 0), (2, 0), (0, 0)]),
    ]:
        uploaded, computed = whole.to("xla"), whole.to("xla") * 1
        for x in (xs.mark_sharding(each, grid, spec) for each in (uploaded, computed)):
            assert x.sharding_spec == text
            for shard, corner in zip(x.local_shards, corners, strict=True):
                assert tuple(each.start for each in shard.indices) == corner
                assert_close(shard.unpadded_data, whole[tuple(shard.indices)], 0)
            assert_close([x, x.sum(), x.t() @ x], [whole, whole.sum(), whole.t() @ whole])
    partial = xs.mark_sharding(whole.to("xla"), grid, ("a", None))
    assert [each.replica_id for each in partial.local_shards] == [0, 0, 1, 1]
    assert partial.sharding_type == xs.ShardingType.PARTIAL
    table = visualize_tensor_sharding(partial)
    assert [str(cell) for cell in table.columns[0].cells] == ["CPU [1, 3]", "CPU [0, 2]"]
    hybrid = xs.HybridMesh((1, 2), (2, 1), ("a", "b"))
    assert hybrid.get_logical_mesh().tolist() == [[0, 1], [2, 3]]


@in_spmd_mode
def test_copies_and_writes_keep_a_sharding():
    line, rows = mesh(a=4), "{devices=[4,1]0,1,2,3}"
    x = sharded(randn(8, 4), line, "a", None)
    x.copy_(randn(8, 4, seed=1))
    assert executions() == 0, "an upload goes straight to its devices"
    kept = [x.clone(), x.detach(), copy.deepcopy(x), torch.zeros_like(x)]
    x.view(-1).mul_(2)
    x[1:3, 0] = 5
    kept[0].normal_()
    torch_xla.sync()
    assert {spec_of(each) for each in (x, *kept)} == {rows}
    assert (spec_of(x.t()), spec_of(torch.ones(2).to("xla"))) == ("{devices=[1,4]0,1,2,3}", "")
    expected = 2 * randn(8, 4, seed=1)
    expected[1:3, 0] = 5
    with pytest.raises(RuntimeError, match=r"f32\[8,4\] has the sharding .* clear_sharding"):
        xs.mark_sharding(x, line, (None, "a"))
    assert spec_of(xs.clear_sharding(x)) == ""
    xs.mark_sharding(x.t(), line, ("a", None))
    assert shard_shapes(x) == {(8, 1)}
    part = xs.mark_sharding(x[:4], line, ("a", None))
    assert (shard_shapes(part), shard_shapes(x)) == ({(1, 4)}, {(8, 1)})
    assert_close([x, part], [expected, expected[:4]], 0)


@in_spmd_mode
def test_shards_can_be_replaced():
    x = xs.mark_sharding(torch.arange(6).to("xla"), mesh(a=4), ("a",))
    shards = x.local_shards
    for shard in shards:
        shard.unpadded_data = -shard.unpadded_data
    x.load_local_shards_(shards[::-1])
    assert x.tolist() == [0, -1, -2, -3, -4, -5]
    shards[0].data = torch.zeros(3)
    for wrong, message in (shards, r"must be i64\[2\]"), (shards[1:], "a shard for each"):
        with pytest.raises(RuntimeError, match=message):
            x.load_local_shards_(wrong)


@in_spmd_mode
def test_a_spec_that_does_not_fit_is_named_with_its_mesh():
    grid, x = mesh(a=2, b=2), torch.ones(4, 2).to("xla")
    for spec, message in [
        (("a",), r"\('a',\) on Mesh.* shape \(4, 2\)"),
        (("a", "c"), "axis 'c', which Mesh"),
        ((0, 2), "axis 2, which Mesh"),
        (("a", ("b", "a")), "an axis of Mesh.* more than once"),
        ("a", "must be a tuple"),
    ]:
        with pytest.raises(ValueError, match=message):
            xs.mark_sharding(x, grid, spec)
    for arguments in ([0, 1], (2,)), ([0, 1, 2, 2], (4,)), (range(4), (3,)), (range(4), (4,), "ab"):
        with pytest.raises(ValueError, match="Mesh"):
            xs.Mesh(*arguments)
    with pytest.raises(ValueError, match="is on cpu"):
        xs.mark_sharding(x.cpu(), grid, ("a", None))


@in_spmd_mode
def test_a_bad_index_poisons_only_what_depends_on_it():
    line = mesh(a=4)
    table, rows = sharded(randn(8, 2), line, "a", None), sharded(torch.arange(4) * 3, line, "a")
    bad, good = table[rows], table * 2
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        torch_xla.sync(wait=True)
    assert_close(good + 1, randn(8, 2) * 2 + 1)
    with pytest.raises(IndexError):
        (bad + good[:4]).cpu()


def draw():
    torch.manual_seed(3)
    x = torch.empty(6, 8, device="xla")
    if xr.is_spmd():
        xs.mark_sharding(x, mesh(a=2, b=2), ("a", "b"))
    return x.uniform_().cpu()


def test_random_values_do_not_depend_on_the_sharding():
    assert_close(ranks.in_process(draw, devices=4, XLA_USE_SPMD=1), draw(), 0)


@in_spmd_mode
def test_the_loader_shards_the_tensors_of_its_specs():
    line = mesh(a=4)
    batches = [{"x": randn(size, 2), "y": torch.arange(size)} for size in (8, 3)]
    rows = xs.ShardingSpec(line, ("a", None), minibatch=True)
    for sharding in rows, {"x": rows, "y": None}:
        moved = list(pl.MpDeviceLoader(batches, "xla", input_sharding=sharding))
        assert [shard_shapes(each["x"]) for each in moved] == [{(2, 2)}, {(1, 2)}]
        assert spec_of(moved[0]["y"]) == ""
        assert_close(moved, batches, 0)
    assert_close(rows._upload_own_rows(randn(8, 2), "xla"), randn(8, 2), 0)
    with pytest.raises(KeyError, match="'y'"):
        list(pl.MpDeviceLoader(batches, "xla", input_sharding={"x": rows}))


@pytest.mark.parametrize("kernels", [0, 1])
@in_spmd_mode
def test_a_manual_region_works_device_by_device(kernels):
    xs.set_global_mesh(mesh(a=2, b=2))
    whole, weight = randn(16, 8).requires_grad_(), randn(8, 8, seed=1)
    expected = torch.cat([(part @ weight).softmax(0) * 2 for part in whole.chunk(2)])
    expected.square().sum().backward()

    x = whole.detach().to("xla").requires_grad_()
    own = (xs.enable_manual_sharding(x, ("a", None)) @ weight.to("xla")).softmax(0)
    torch_xla.sync()
    with pytest.raises(RuntimeError, match="disable_manual_sharding"):
        own.cpu()
    with pytest.raises(ValueError, match="is manual"):
        xs.mark_sharding(own, xs.get_global_mesh(), ("a", None))
    joined = xs.disable_manual_sharding(own * 2, ("a", None), (16, 8))
    joined.square().sum().backward()
    assert_close([joined, x.grad], [expected, whole.grad])


@in_spmd_mode
def test_a_loop_refuses_a_manual_value_that_it_would_share():
    xs.set_global_mesh(mesh(a=4))
    own = xs.enable_manual_sharding(randn(8).to("xla"), ("a",)) * 2

    def step(carried, row):
        local = xs.enable_manual_sharding(carried, ("a",)) * own
        return xs.disable_manual_sharding(local, ("a",), (8,)) + row, row

    last = scan(step, randn(8).to("xla"), randn(3, 8).to("xla"))[0]
    with pytest.raises(RuntimeError, match="cannot share a manual value"):
        last.cpu()


@in_spmd_mode
def test_collectives_on_manual_tensors_run_among_the_devices():
    xs.set_global_mesh(mesh(a=4))
    whole, pairs = torch.arange(8.0), [[0, 2], [3, 1]]
    own = xs.enable_manual_sharding(whole.to("xla"), ("a",))

    def of_all(each):
        return xs.disable_manual_sharding(each, ("a",), (4 * len(each),)).tolist()

    assert of_all(xm.all_reduce("sum", own + 1)) == [16, 20] * 4
    assert of_all(xm.all_gather(own, groups=pairs)) == [0, 1, 4, 5, 6, 7, 2, 3] * 2
    assert of_all(xm.reduce_scatter("max", own, 1, 0, 2, pairs)) == [4, 7, 5, 6]
    assert of_all(xm.all_to_all(own, 0, 0, 2, pairs)) == [0, 4, 7, 3, 1, 5, 6, 2]
    assert of_all(whole.to("xla")[own.long()]) == whole.tolist()
    with pytest.raises(IndexError, match="index 8"):
        of_all(whole.to("xla")[own.long() + 1])
