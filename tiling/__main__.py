"""python -m ops.tiling: prints or saves the TCubeTiling for one product."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

from .chips import chip_named
from .problem import ELEMENT_BYTES, TEMPLATES, Problem, TilingError
from .search import generate
from .summary import summary


def _base_tile(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"\s*(\d+)\s*[xX,]\s*(\d+)\s*", text):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"expected baseM x baseN, such as 256x128, got {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ops.tiling", description="Generates the Ascend TCubeTiling for [M, K] @ [K, N]."
    )
    for name in "mnk":
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--soc", default="Ascend910B1", help="910B1 to 910B4, or a 910_93 model (default: %(default)s)")
    parser.add_argument("--dtype", choices=ELEMENT_BYTES, default="float16", help="of a and b (default: %(default)s)")
    parser.add_argument("--transpose-a", action="store_true", help="a is stored as [K, M]")
    parser.add_argument("--transpose-b", action="store_true", help="b is stored as [N, K], like a Linear's weight")
    parser.add_argument("--bias", action=argparse.BooleanOptionalAction, default=True, help="add a float32 bias")
    parser.add_argument("--template", choices=TEMPLATES, default="mdl", help="of Matmul (default: %(default)s)")
    parser.add_argument("--cores", type=int, help="vector cores to divide the product among (default: all)")
    parser.add_argument("--base", type=_base_tile, metavar="MxN", help="fix the base tile, such as 256x128")
    parser.add_argument("--json", action="store_true", help="print the 50 fields as one object, not the summary")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the struct's 200 bytes")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        problem = Problem(
            args.m, args.n, args.k, args.dtype, args.transpose_a, args.transpose_b, args.bias, args.template
        )
        tiling = generate(problem, args.soc, cores=args.cores, base=args.base)
        if args.out:
            args.out.write_bytes(tiling.to_bytes())
    except (TilingError, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    print(json.dumps(tiling._asdict()) if args.json else summary(tiling, problem, chip_named(args.soc)))


if __name__ == "__main__":
    main()
