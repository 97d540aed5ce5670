"""Builds the native core where there is a compiler. All else is in pyproject.toml."""

import os
from glob import glob

from setuptools import Extension, setup

# For CI: any warning is an error, and so is a core that does not build.
strict = bool(os.environ.get("FASTPIPE_STRICT_BUILD"))
warnings = ["-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror"] if strict else []
flags = ["-O3", "-std=gnu11", "-fvisibility=hidden", *warnings]
extensions = [
    Extension(
        f"fastpipe.native._{name}",
        sorted(glob(f"fastpipe/native/{name}/*.c")),
        depends=glob(f"fastpipe/native/{name}/*.h"),
        extra_compile_args=flags,
        optional=not strict,
    )
    for name in ("core", "pixels")
]
setup(ext_modules=extensions if os.name == "posix" else [])
