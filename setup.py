"""The packages, and the optional CPU operators. Where those do not compile, onnxruntime's own kernels run."""

import platform
import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup

operators = Extension(
    "mdha.plugins._cpu_operators",
    sources=sorted(glob("plugins/cpu/**/*.c", recursive=True)),
    depends=sorted(glob("plugins/cpu/**/*.h", recursive=True)),
    extra_compile_args=[
        *("-O2", "-g0", "-std=gnu11", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-math-errno"),
        "-ffp-contract=off",  # The compiler may not fuse what the source rounds twice, or the bits would vary.
    ],
    libraries=["m"],
    optional=True,
)
folders = ("cli", "export", "models", "plugins", "runtime")
setup(
    packages=[
        "mdha",
        *(".".join(("mdha", *x.parent.parts)) for top in folders for x in Path(top).rglob("__init__.py")),
    ],
    ext_modules=[operators] if (sys.platform, platform.machine()) == ("linux", "x86_64") else [],
)
