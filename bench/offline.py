"""Runs a host's code in a process of its own, with no network where the system allows that."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib

ROOT = Path(__file__).parent.parent


# A new network namespace has its loopback down, and torchrun waits for it for ever.
WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def _isolation():
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", WITH_LOOPBACK]
    works = (
        shutil.which("unshare")
        and not subprocess.run([*command, "true"], capture_output=True, check=False).returncode
    )
    return command if works else []


def run_offline(folder, *arguments):
    """Runs Python in `folder`, and returns all that it printed."""
    settings = folder / "settings"
    for home in (settings, settings / "Ultralytics"):  # the hosts would download this font
        home.mkdir(exist_ok=True)
        shutil.copy(
            Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", home / "Arial.ttf"
        )
    # YOLOv7 calls a function that NumPy 2.4 has under its newer name only.
    (settings / "sitecustomize.py").write_text("import numpy; numpy.trapz = numpy.trapezoid")
    environment = os.environ | {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{settings}",
        "AGRIKERN_STRICT": "1",
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(settings),
        "YOLOV5_CONFIG_DIR": str(settings),
        "WANDB_MODE": "disabled",
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",  # YOLOv7 cannot read its own files without it
    }
    command = [*_isolation(), sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1500,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-5000:]
    return done.stdout
