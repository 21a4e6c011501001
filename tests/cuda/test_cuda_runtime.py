"""Being a good citizen on the GPU: graphs, streams, threads, memory, and sizes past 32 bits."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from matmul_cases import DTYPES, Case, assert_accurate
from torch.profiler import ProfilerActivity, profile

import ops

pytestmark = pytest.mark.cuda

SHAPES = [(64, 64, 64), (4, 256, 16384), (1030, 1100, 515), (2048, 2048, 1024)]  # plain, split K, repacked, large


def full(shape, value, dtype=torch.float16):
    return torch.full(shape, value, dtype=dtype, device="cuda")


def everywhere(tensor, value):
    return [tensor.amin().item(), tensor.amax().item()] == [value, value]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_graph_replay_sees_new_values(dtype, shape):
    problem = Case(*shape, dtype).build("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ops.matmul_prelu(*problem[:4])
    for size in (1.0, 1e-2, 1e3):
        for tensor in problem[1:4]:
            tensor.normal_(std=0.1)
        problem.a.normal_(std=size)
        graph.replay()
        assert_accurate(out, problem)


def test_a_training_step_can_be_captured():
    operands = [x.requires_grad_() for x in Case(300, 72, 136, torch.bfloat16).build("cuda")[:4]]

    def step():
        return torch.autograd.grad(ops.matmul_prelu(*operands).sum(), operands)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    operands[0].detach().normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("threads", [1, 2])
def test_streams_do_not_share_scratch(dtype, threads):
    b = full((16384, 256), 1, dtype)
    work = [(torch.cuda.Stream(), full((4, 16384), value, dtype)) for value in (1, 2)]
    torch.cuda.synchronize()

    def launch(index):
        stream, a = work[index % 2]
        with torch.cuda.stream(stream):
            return ops.matmul_prelu(a, b, None, 0.25)

    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(launch, range(2000)))
    torch.cuda.synchronize()
    assert everywhere(torch.stack(results[0::2]), 16384)
    assert everywhere(torch.stack(results[1::2]), 32768)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_products_that_fill_the_card_can_overlap(dtype):
    problems = [Case(m, 4096, 4096, dtype).build("cuda") for m in (4096, 1160)]
    expected = [ops.matmul_prelu(*problem[:4]) for problem in problems]
    streams, matches = [torch.cuda.Stream(priority=priority) for priority in (0, -1)], []
    torch.cuda.synchronize()
    for index in [0, 1] * 20:
        with torch.cuda.stream(streams[index]):
            matches.append((ops.matmul_prelu(*problems[index][:4]) == expected[index]).all())
    torch.cuda.synchronize()
    assert torch.stack(matches).all()


def test_a_new_thread_can_make_its_first_gpu_call():
    problem = Case(256, 256, 256, torch.float16).build("cuda")
    ops.matmul_prelu(*problem[:4])  # leaves a free block, so that the thread's call reaches no allocator
    with ThreadPoolExecutor(1) as pool:
        assert_accurate(pool.submit(ops.matmul_prelu, *problem[:4]).result(), problem)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [64, 200, 1024])
def test_each_operand_may_come_from_the_kernel_just_before(dtype, size):
    identity = torch.eye(size, dtype=dtype, device="cuda")
    x, ones = full((size, size), 0, dtype), full((size,), 1, dtype)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # replayed, the kernels follow each other with no gap
        for _ in range(20):
            x = ops.matmul(x, identity, ones)
            x = ops.matmul(identity, x, ones)
            x = ops.matmul(ones[:, None], ones[None], x[-1])
            x = ops.matmul_prelu(-ones[:, None], ones[None], None, ops.matmul(-identity, x)[-1])
    graph.replay()
    assert everywhere(x, 60)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_host_synchronisation(dtype):
    operands = [x.requires_grad_() for x in Case(130, 67, 45, dtype).build("cuda")[:4]]
    for _ in range(2):  # loading a kernel may wait for the device, and only the second pass adds to the gradients
        ops.matmul_prelu(*operands).sum().backward()
    torch.cuda._sleep(1_000_000_000)
    ops.matmul_prelu(*operands).sum().backward()
    assert not torch.cuda.current_stream().query()


def test_the_tensors_device_is_used():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    problem = Case(64, 64, 64, torch.float16).build("cuda:1")
    assert_accurate(ops.matmul_prelu(*problem[:4]), problem)
    assert torch.cuda.current_device() == 0


def test_one_kernel_a_call():
    shapes = [(1024, 640, 256), (4096, 4096, 1024), (32768, 512, 128), (128, 80, 200)]
    problems = [Case(*shape, torch.bfloat16, b_layout=b).build("cuda") for shape in shapes for b in ("row", "col")]
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for problem in problems:
            ops.matmul_prelu(*problem[:4])
        torch.cuda.synchronize()
    kernels = [event.name for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(kernels) == len(problems), kernels
    assert all("fusedops" in name for name in kernels), kernels


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(3072, 3072, 3072), (4099, 4099, 4099), (64, 64, 1 << 18), (1 << 22, 3, 3)], ids=str)
def test_scratch_is_bounded(dtype, shape):
    operands = Case(*shape, dtype).build("cuda")[:4]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ops.matmul_prelu(*operands)
    scratch = torch.cuda.max_memory_allocated() - before - out.nbytes
    assert scratch < 2 * sum(x.nbytes for x in (*operands, out)) + (32 << 20)


@pytest.mark.parametrize("room", [0, 200 << 20], ids=["for nothing", "for the output only"])
def test_running_out_of_memory_leaves_the_device_usable(room):
    problem = Case(6144, 6144, 6147).build("cuda")  # unaligned float32 of this size needs scratch
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
    try:
        # The blocks that are still cached belong to the other stream.
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(torch.OutOfMemoryError, match="matmul_prelu"):
            ops.matmul_prelu(*problem[:4])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    small = Case(64, 64, 67).build("cuda")
    assert_accurate(ops.matmul_prelu(*small[:4]), small)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(524289, 4096, 8), (524289, 8, 4096), (8, 524296, 4096), (2**24 + 1, 8, 1), (8, 2**24 + 1, 1), (2, 3, 65536)],
)
def test_large_sizes(m, n, k):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of GPU memory")
    a, b = full((m, k), 1), full((k, n), -1)
    a[-1], b[:, -1] = 0.5, -0.5  # an offset that wraps would read the wrong place
    out = ops.matmul_prelu(a, b, full((n,), 0), 0.25)
    parts = [out[:-1, :-1], out[-1, :-1], out[:-1, -1], out[-1, -1]]
    correct = [everywhere(part, -k / share) for part, share in zip(parts, (4, 8, 8, 16), strict=True)]
    del a, b, out, parts
    torch.cuda.empty_cache()
    assert all(correct)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [3, 8])
def test_more_than_65535_batches(dtype, size):
    problem = Case(size, size, size, dtype, a_batch=(65537,), b_batch=(65537,)).build("cuda")
    assert_accurate(ops.matmul_prelu(*problem[:4]), problem)


def test_a_green_context_stays_current():
    script = """
import torch, ops
a = torch.ones(256, 256, device="cuda")
green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
green.set_context()
out = ops.matmul(a, a)
green.pop_context()
assert (out == 256).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_import_makes_no_context():
    script = "import torch, ops; assert not torch.cuda.is_initialized() and not torch._C._cuda_hasPrimaryContext(0)"
    subprocess.run([sys.executable, "-c", script], check=True)
