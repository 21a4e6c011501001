"""The native build. Each backend is one module here, with two functions:

find_toolchain() -> toolchain          raises MissingToolchain, saying what is missing
build(toolchain, job) -> list[Path]    the libraries to install in ops/, the first named libfusedops_<backend>.so;
                                       raises BuildFailure
"""

BACKENDS = ["cuda", "rocm", "ascend"]


class MissingToolchain(Exception):
    """A backend cannot be built on this machine."""


class BrokenToolchain(MissingToolchain):
    """Its compiler is here, and fails on a trial."""


class BuildFailure(Exception):
    """A compiler or linker failed."""
