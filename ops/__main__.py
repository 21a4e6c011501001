"""The command line: python -m ops <command>."""

import argparse
import sys
from importlib import import_module

# Each command's module has main(argv: list[str]) -> int, and parses its own arguments.
COMMANDS = {
    "info": ("._cli.info", "show which backends were built, which is live, and the plan for a problem"),
    "check": ("._cli.check", "run the ops on this machine's device against float64"),
    "run": ("._cli.run", "run a program with its float32 products on our kernels"),
    "bench": (".bench.command", "time the ops beside their peers"),
    "tune": (".tuning.command", "find the fastest plans for your shapes and save them"),
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m ops", description="Fused operators for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="command")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = COMMANDS[parser.parse_args(argv[:1]).command]
    return import_module(module, __package__).main(argv[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
