"""The optional CPU operators. Where they do not compile, the cpu back end uses onnxruntime's own kernels."""

import platform
import sys
from glob import glob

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
setup(ext_modules=[operators] if (sys.platform, platform.machine()) == ("linux", "x86_64") else [])
