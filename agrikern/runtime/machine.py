"""What this machine and this install can run."""

import functools
import importlib.metadata
import platform
from pathlib import Path

import torch

from agrikern.runtime import native
from agrikern.runtime.backend import KernelError, current_backend


@functools.cache
def package_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def describe_machine() -> dict[str, str]:
    try:
        kernels = f"{native.level()} (this CPU runs {', '.join(native.levels())})"
    except KernelError as error:
        kernels = str(error)
    cards = [
        "{} (sm_{}{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
        for i in range(torch.cuda.device_count())
    ]
    return {
        "agrikern": package_version("agrikern"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": package_version("triton"),
        "cuda-bindings": package_version("cuda-bindings"),
        "backend": current_backend(),
        "cpu": _processor(),
        "threads": str(torch.get_num_threads()),
        "cpu kernels": kernels,
        "gpu": ", ".join(cards) or "none",
    }
