"""The built-in families of cases."""

from dataclasses import replace
from itertools import product

from .case import CHOICES, ELEMENTWISE, Case

SYNTHETIC_DATA = (
    "normal",
    "pruned",
    "softmax",
    "cross-entropy",
    "log-normal",
    "gram",
    "second-moments",
    "tiny-columns",
)

# matmul_prelu's families, which the headline figures average over.
WORKLOADS = {
    "large": [
        Case(4096, 4096, 4096, "bfloat16", "nk"),
        Case(8192, 8192, 8192, "bfloat16", "nk"),
        Case(3072, 3072, 3072, "float16", "kn"),
        Case(8192, 3072, 768, "bfloat16", "nk"),
    ],
    "tall": [
        Case(65536, 512, 128, "bfloat16", "nk"),
        Case(65536, 1024, 512, "bfloat16", "nk"),
        Case(204800, 80, 144, "float16", "nk"),
    ],
    "fp32": [Case(m, 3072, 3072, "float32", "kn") for m in (3072, 512, 256, 128, 64, 32, 16)],
    "fp32-layers": [
        Case(65536, 256, 512, "float32", "nk"),
        Case(2048, 1024, 479, "float32", "nk"),
        Case(32008, 512, 128, "float32", "nk"),
        Case(200704, 128, 64, "float32", "nk"),
    ],
    "tf32": [Case(m, 3072, 3072, "tf32", "kn") for m in (3072, 512, 256, 128, 64, 32, 16)],
    "small": [
        Case(1024, 640, 256, "float16", "kn", out="float32"),
        Case(128, 80, 200, "float32", "kn"),
        Case(128, 200, 90, "float32", "kn"),
        Case(1000, 128, 576, "float32", "nk"),
        Case(2048, 512, 13, "float32", "nk"),
    ],
    "skinny": [
        Case(1, 4096, 4096, "bfloat16", "nk"),
        Case(16, 4096, 4096, "bfloat16", "nk"),
        Case(64, 14336, 4096, "bfloat16", "nk"),
        Case(128, 3072, 3072, "float16", "kn"),
        Case(256, 256, 16384, "bfloat16", "kn"),
    ],
    "ragged": [
        Case(4097, 4095, 4093, "bfloat16", "nk"),
        Case(2048, 50257, 768, "bfloat16", "nk"),
        Case(65536, 512, 13, "float16", "nk"),
        Case(8192, 1024, 479, "bfloat16", "nk"),
        Case(65536, 1, 256, "float16", "nk"),
    ],
}


def _width() -> list[Case]:
    """Every op through every way of calling it, at a small and a large size that no kernel was tuned on."""
    cases = []
    for base in (Case(200, 328, 168), Case(6000, 2304, 1408)):
        for op in ("matmul_prelu", "matmul_sigmoid", "matmul_gelu", "matmul_gated_silu", "fused_linear", *ELEMENTWISE):
            plain = replace(base, op=op)
            cases += [plain, replace(plain, clock="call"), replace(plain, way="training")]
            cases += [replace(plain, dtype="float32"), replace(plain, batch=6, m=base.m // 4)]
            cases += [replace(plain, view=view) for view in ("transposed", "sliced", "offset")]
            if op not in ELEMENTWISE:
                cases.append(replace(plain, way="autocast"))
        for plain in (replace(base, op="fused_conv1d", batch=4), replace(base, op="grouped_matmul", groups=6)):
            cases += [plain, replace(plain, clock="call"), replace(plain, way="training")]
        for op in ("matmul", "matmul_int4", "matmul_int8", "matmul_fp8"):
            cases += [replace(base, op=op), replace(base, op=op, clock="call")]
    return cases


def _tenfold() -> list[Case]:
    """Each kind of product at one size, then with M, N and K in turn ten times as large."""
    base = Case(3000, 1152, 704)
    kinds = [base, replace(base, dtype="float32"), replace(base, n=1151, k=703), replace(base, way="training")]
    kinds += [replace(base, op=op) for op in ("matmul_gated_silu", "matmul_int4", "matmul_fp8")]
    kinds.append(replace(base, op="grouped_matmul", groups=6))
    return [
        replace(kind, m=kind.m * m, n=kind.n * n, k=kind.k * k)
        for kind in kinds
        for m, n, k in ((1, 1, 1), (10, 1, 1), (1, 10, 1), (1, 1, 10))
    ]


# A recommender's attention unit, a PINN, a neural field, a funnel of ragged widths, and two uniform stacks.
_CHAINS = [
    Case(m, n, k, dtype, op=f"mlp_{activation}", hidden=hidden)
    for k, hidden, n, activation in (
        (144, "80-40", 1, "sigmoid"),
        (3, "64-64-64-64", 1, "tanh"),
        (32, "64-64", 4, "relu"),
        (39, "100-50", 10, "prelu"),
        (32, "32-32-32", 32, "prelu"),
        (128, "128-128-128", 128, "prelu"),
    )
    for dtype in ("bfloat16", "float32")
    for m in (1000, 2**15, 2**20)
]

FAMILIES = {
    **WORKLOADS,
    "fp32-nk": [replace(case, layout="nk") for case in WORKLOADS["fp32"]],
    "fp32-data": [
        *(Case(3072, 3072, 3072, "float32", "kn", op="matmul", data=data) for data in SYNTHETIC_DATA),
        Case(50257, 768, 4096, "float32", "kn", op="matmul", view="transposed", data="gpt2-head-dw"),
        Case(4096, 768, 50257, "float32", "kn", op="matmul", data="gpt2-head-dx"),
        Case(768, 3072, 4096, "float32", "kn", op="matmul", view="transposed", data="bert-dense-dw"),
    ],
    "fp32-selections": [
        Case(3072, 3072, 3072, "float32", "kn", op="matmul", data=data)
        for data in ("identity", "permutation", "one-hot")
    ],
    "call": [
        *(replace(case, clock="call") for case in WORKLOADS["small"]),
        Case(128, 80, 200, "float32", op="fused_linear", clock="call"),
        Case(32, 128, dtype="float32", op="tanh", clock="call"),
    ],
    "training": [
        replace(case, way="training")
        for case in (
            Case(3072, 3072, 3072, "float32", "kn"),
            Case(32008, 512, 128, "float32"),
            *WORKLOADS["tall"],
            Case(8192, 3072, 768),
            Case(128, 80, 200, "float32", clock="call"),
        )
    ],
    "elementwise": [
        *(Case(8192, 8192, dtype=dtype, op=op) for op, dtype in product(ELEMENTWISE, ("bfloat16", "float32"))),
        *(Case(8192, 8192, op=op, view=view) for op, view in product(("tanh", "add"), CHOICES["view"][1:])),
    ],
    "convolution": [
        Case(m, n, k, dtype, op="fused_conv1d", batch=batch)
        for batch, m, n, k in ((8, 4001, 512, 128), (64, 3136, 128, 64))
        for dtype in ("float32", "tf32", "bfloat16")
    ],
    "gated": [
        Case(m, n, k, op="matmul_gated_silu") for m, n, k in ((8192, 1536, 576), (4096, 14336, 4096), (16, 14336, 4096))
    ],
    "grouped": [Case(m, 2048, 1536, op="grouped_matmul", groups=64) for m in (512, 16384)],
    "quantized": [
        Case(m, 8192, 8192, op=op)
        for op, sizes in (("matmul_int4", (1, 16, 64, 4096)), ("matmul_int8", (1, 16)), ("matmul_fp8", (4096,)))
        for m in sizes
    ],
    "mlp": _CHAINS,
    # ReLU's kinks would leave a deep chain's gradients nothing to be checked against.
    "mlp-training": [replace(case, way="training") for case in _CHAINS if case.op != "mlp_relu"],
    "cliffs": [
        Case(3, 1, 3, "float32", "kn", op="matmul", batch=2**20),
        Case(1, 1, 128, "float32", op="matmul", batch=2**16),
        Case(4, 4, 4, layout="kn", op="matmul", batch=2**18),
        Case(27, 27, 64, "float32", op="matmul", batch=2**14),
        Case(2**22, 1, 4, op="matmul"),
        Case(1, 1, 2**24, "float32", op="matmul"),
        Case(64, 64, 2**16, "float32", "kn", op="matmul", view="transposed"),
        Case(4, 1024, 1024, "float32", op="fused_conv1d", batch=256),
        Case(8 * 8192, 64, 64, op="grouped_matmul", groups=8192, data="even"),
        Case(2, 2048, 2048, "float32", op="grouped_matmul", groups=64),
        Case(2**20, 64, 64, op="grouped_matmul", groups=4, way="training"),
    ],
    "width": _width(),
    "tenfold": _tenfold(),
    "compile": [
        replace(case, way="compile")
        for case in _width()
        if case == Case(case.m, case.n, case.k, op=case.op, groups=case.groups)
    ],
}


def family(name: str) -> list[Case]:
    if name == "workloads":
        return [case for member in WORKLOADS for case in family(member)]
    return [replace(case, family=name) for case in FAMILIES[name]]
