"""Builds one extension module per CPU level, with ninja and pybind11. PyTorch is not needed."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

LEVELS = {"baseline": []}
if platform.machine() == "x86_64":
    LEVELS["avx2"] = ["-mavx2", "-mfma"]
    LEVELS["avx512"] = [*LEVELS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
# Fused multiply-adds and an inline square root. Never -ffast-math: NaN must propagate.
FLAGS += ["-ffp-contract=fast", "-fno-math-errno"]
FLAGS += ["-fno-tree-ter"]  # keeps interleaved chains (Quad, in maths.h) in the order written


class NinjaBuild(build_ext):
    """Compiles the same sources once per level, in parallel and incrementally."""

    def build_extensions(self):
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            self.write_rules(ninja.Writer(file))
        if subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", folder], check=False).returncode:
            self.warn(
                "the CPU kernels were not built, so agrikern will run plain PyTorch on the CPU. "
                "They need a C++17 compiler and Python's headers (on Debian, g++ and python3-dev)"
            )

    def write_rules(self, writer):
        compiler = os.environ.get("CXX", "c++")
        extra = os.environ.get("CXXFLAGS", "")
        headers = [f"-isystem{pybind11.get_include()}", f"-isystem{sysconfig.get_path('include')}"]
        compile_ = f"{compiler} {shlex.join(FLAGS + headers)} $level {extra} -MMD -MF $out.d"
        writer.rule("compile", f"{compile_} -c $in -o $out", depfile="$out.d", deps="gcc")
        lookup = "-undefined dynamic_lookup" if sys.platform == "darwin" else ""
        writer.rule("link", f"{compiler} -shared {lookup} {extra} $in -o $out")
        for extension in self.extensions:
            module = extension.name.rpartition(".")[2]
            level = {"level": [*extension.extra_compile_args, f"-DAGRIKERN_MODULE={module}"]}
            objects = []
            for source in map(Path, extension.sources):
                target = f"{module}/{source.stem}.o"
                objects += writer.build(target, "compile", str(source.resolve()), variables=level)
            library = Path(self.get_ext_fullpath(extension.name)).resolve()
            writer.build(str(library), "link", objects)


setup(
    ext_modules=[
        Extension(
            f"agrikern.runtime._cpu_{level}",
            sources=sorted(map(str, Path("csrc/cpu").glob("*.cpp"))),
            extra_compile_args=flags,
            optional=True,
        )
        for level, flags in LEVELS.items()
    ],
    cmdclass={"build_ext": NinjaBuild},
)
