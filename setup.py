"""Builds each backend that has a toolchain. docs/install.md lists the settings."""

import sys
from pathlib import Path

from setuptools import find_packages, setup

sys.path.insert(0, str(Path(__file__).parent))

from build_support.commands import setup_arguments

setup(packages=find_packages(include=["ops", "ops.*"]), package_dir={"ops.tiling": "tiling"}, **setup_arguments())
