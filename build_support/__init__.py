"""The native build. Each backend is one module here, with two functions:

find_toolchain() -> toolchain          raises MissingToolchain, saying what is missing
build(toolchain, job) -> list[Path]    the libraries to install in ops/, the first named libfusedops_<backend>.so
"""

BACKENDS = ["cuda", "rocm", "ascend"]


class MissingToolchain(Exception):
    """A backend cannot be built on this machine."""
