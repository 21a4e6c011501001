"""Two gloo processes on loopback. They start once and run every check, since starting them is the slow part."""

import copy
import itertools
import os
import sys
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ops


def test_two_processes(tmp_path):
    mp.spawn(run_checks, (tmp_path,), nprocs=2)


def run_checks(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2))
    mesh = dist.init_device_mesh("cpu", (2,))
    for check in (check_data_parallel, check_sharding_rules, check_sharded_k, check_modules_and_errors):
        torch.manual_seed(0)
        check(mesh)
    dist.destroy_process_group()


def mlp():
    return nn.Sequential(nn.Linear(6, 10), nn.PReLU(10, -0.5), nn.Linear(10, 4), nn.Sigmoid())


@mock.patch("ops._model.layers.lacks_kernels", lambda x: False)  # or the CPU would run the model as written
class Watching(TorchDispatchMode):
    """On the CPU, a fused model takes our ops only where a mode or a compiler sees the call."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        return function(*arguments, **(options or {}))


def check_data_parallel(mesh):
    from torch.distributed.fsdp import fully_shard

    def train(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            with Watching():
                loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
        return loss, [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]

    model, x = mlp(), torch.randn(8, 6)
    _, expected = train(copy.deepcopy(model), x)
    for wrap in (nn.parallel.DistributedDataParallel, lambda module: fully_shard(module, mesh=mesh)):
        loss, trained = train(wrap(ops.fuse(copy.deepcopy(model))), x.chunk(2)[mesh.get_rank()])
        torch.testing.assert_close(trained, expected)
        assert any("FusedMatmul" in name for name in node_names(loss.grad_fn))


def node_names(node):
    return [node.name(), *(name for inner, _ in node.next_functions if inner for name in node_names(inner))]


def compare(function, tensors, placements, mesh):
    """Checks the result and gradients against one process's, and returns the result's placement."""
    from torch.distributed.tensor import distribute_tensor

    whole = [x.clone().requires_grad_() for x in tensors]
    sharded = [distribute_tensor(x, mesh, [p]).requires_grad_() for x, p in zip(tensors, placements, strict=True)]
    out, expected = function(*sharded), function(*whole)
    torch.testing.assert_close(out.full_tensor(), expected)
    out.full_tensor().square().sum().backward(), expected.square().sum().backward()
    torch.testing.assert_close([x.grad.full_tensor() for x in sharded], [x.grad for x in whole], rtol=1e-4, atol=1e-4)
    return out.placements[0]


def check_sharding_rules(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    whole, rows, columns = Replicate(), Shard(0), Shard(1)
    a, b, bias, alpha = torch.randn(5, 7), torch.randn(7, 3), torch.randn(3), torch.randn(3)  # all split unevenly
    results = {
        pair: compare(ops.matmul_prelu, (a, b, bias, alpha), (*pair, whole, rows), mesh)
        for pair in itertools.product((whole, rows, columns), repeat=2)
    }
    assert (results[rows, whole], results[whole, columns], results[columns, rows]) == (rows, columns, whole)
    assert compare(ops.matmul_prelu, (a, b, bias, alpha[:1]), (whole, columns, rows, whole), mesh) == columns
    assert compare(ops.matmul_sigmoid, (torch.randn(4, 5, 7), b), (Shard(1), whole), mesh) == Shard(1)
    assert compare(ops.matmul, (torch.randn(1, 5, 7), torch.randn(4, 7, 3)), (whole, rows), mesh) == rows
    for pair in ((rows, whole), (columns, rows)):
        tensors = (a, b, torch.randn(5, 1))
        compare(
            lambda a, b, c: ops.matmul(a, b, activation="gelu", scale=0.5, c=c, beta=2), tensors, (*pair, whole), mesh
        )
    assert compare(lambda x, y: ops.tanh(ops.add(x, y)), (b, bias), (rows, whole), mesh) == rows
    for placement in (rows, columns):
        assert compare(ops.prelu, (b, alpha, bias), (placement, whole, rows), mesh) == placement
    assert compare(ops.matmul_gated_silu, (a, b, -b), (whole, columns, columns), mesh) == columns
    compare(ops.matmul_gated_silu, (a, b, -b), (columns, rows, rows), mesh)

    def grouped(a, b, bias):
        offsets = torch.tensor([2, 5], dtype=torch.int32)
        return ops.grouped_matmul(a, b, offsets if type(a) is torch.Tensor else distribute_tensor(offsets, mesh), bias)

    assert compare(grouped, (a, torch.randn(2, 7, 3), bias), (rows, Shard(2), whole), mesh) == columns


def check_sharded_k(mesh):
    """One all-reduce and no gather, of sums that have not been rounded to bfloat16."""
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    a = distribute_tensor(torch.tensor([[256.0, 1, -256, -2]]).bfloat16(), mesh, [Shard(1)])
    b = distribute_tensor(torch.ones(4, 2).bfloat16(), mesh, [Shard(0)])
    with CommDebugMode() as traffic:
        out = ops.matmul_prelu(a, b, None, 0.25)
    assert {op.__name__: count for op, count in traffic.get_comm_counts().items()} == {"all_reduce": 1}
    assert out.dtype == torch.bfloat16 and out.to_local().tolist() == [[-0.25, -0.25]]
    with torch.inference_mode():
        assert ops.matmul_prelu(a, b, None, 0.25).to_local().tolist() == [[-0.25, -0.25]]
    compiled = torch.compile(lambda a, b: ops.matmul_prelu(a, b, None, 0.25), backend="aot_eager", fullgraph=True)
    assert compiled(a, b).to_local().tolist() == [[-0.25, -0.25]]


def check_modules_and_errors(mesh):
    import pytest
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

    module, x = ops.nn.LinearPReLU(6, 4), torch.randn(8, 6)
    expected, rows = module(x), distribute_tensor(x, mesh, [Shard(0)])
    torch.testing.assert_close(distribute_module(module, mesh)(rows).full_tensor(), expected)
    with pytest.raises(TypeError, match="all must be DTensors"):
        ops.matmul(rows, torch.ones(6, 2))
    with pytest.raises(ValueError, match=r"a of shape \[8, 6\]"):
        ops.matmul(rows, rows)
