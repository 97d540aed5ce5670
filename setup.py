"""Builds the native core where there is a compiler. All else is in pyproject.toml."""

import os
from glob import glob

from setuptools import Extension, setup

# For CI: any warning is an error, and so is a core that does not build.
strict = bool(os.environ.get("FASTPIPE_STRICT_BUILD"))
warnings = ["-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror"] if strict else []
core = Extension(
    "fastpipe.engine._core",
    sorted(glob("fastpipe/engine/core/*.c")),
    depends=["fastpipe/engine/core/core.h"],
    extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", *warnings],
    optional=not strict,
)
setup(ext_modules=[core] if os.name == "posix" else [])
