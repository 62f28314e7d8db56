"""Times frozen detectors beside OpenVINO and ONNX Runtime, interleaved in one process.

    python -m bench.rivals [MODEL...] [--image-size N] [--threads N] [--bfloat16] [--json FILE]

Each runtime gets the same model, BN folded, in ONNX, with its decoded rows as the only output. All
run at one precision: OpenVINO is told which, since it would choose bf16 on a CPU that has it. ONNX
Runtime has no bf16 convs, so it runs in fp32 only. Each sample waits for idle threads.
"""

import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from agrikern.cli.bench import ImageSize, Seconds, Threads, parse_image_size
from agrikern.cli.measurements import describe_setting, print_measurements, write_measurements
from agrikern.cli.output import Filters, JsonPath, check_folders, print_table, with_progress
from agrikern.parity.runs import Setting
from agrikern.runtime.machine import package_version
from agrikern.testing.catalog import is_model, resized, select
from agrikern.testing.models import OUTPUT_LIMIT
from agrikern.timing.bench import Options, measure

RUNTIMES = ("openvino", "onnxruntime")
BFloat16 = Annotated[bool, typer.Option("--bfloat16", help="On all sides, in place of fp32.")]

os.environ.setdefault("CI", "true")  # OpenVINO sends no usage statistics under CI


class Rows(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        return self.model(image)[0]


def in_openvino(path, array, precision):
    import openvino

    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    compiled = openvino.Core().compile_model(path, "CPU", config)
    if compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() != precision:
        raise RuntimeError(f"OpenVINO does not run in {precision} on this CPU")
    request = compiled.create_infer_request()
    return lambda: request.infer(array, share_inputs=True, share_outputs=True)[0]


def in_onnxruntime(path, array):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its workers still spin between operators, but not on into the next rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"image": array})[0]


def runtimes(work, comparable):
    """Each is checked against PyTorch, on what `comparable` takes from the rows."""
    bfloat16 = work.setting.dtype is torch.bfloat16
    work = replace(work, setting=Setting(mode="inference"))  # OpenVINO converts it itself
    model = Rows(work.baseline(channels_last=False)).eval()
    (image,) = work.inputs
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(
            model, (image,), path, input_names=["image"], external_data=False, verbose=False
        )
        runs = {"openvino": in_openvino(path, image.numpy(), "bf16" if bfloat16 else "f32")}
        if not bfloat16:
            runs["onnxruntime"] = in_onnxruntime(path, image.numpy())
    with torch.no_grad():
        expected = comparable(model(image))
    for name, run in runs.items():
        error = float((comparable(torch.from_numpy(run())) - expected).norm() / expected.norm())
        if not error <= (16 * torch.finfo(torch.bfloat16).eps if bfloat16 else OUTPUT_LIMIT):
            raise RuntimeError(f"{name} differs from PyTorch by {error:.1e}")
    return runs


def speedup(result):
    return result.best(RUNTIMES) / result.milliseconds["frozen"]


def compare(cases, *, batch_size, threads, bfloat16, seconds, json, comparable=lambda rows: rows):
    check_folders(json)
    if threads:
        torch.set_num_threads(threads)
    setting = Setting(dtype=torch.bfloat16 if bfloat16 else torch.float32, mode="inference")
    rivals = partial(runtimes, comparable=comparable)
    options = Options(batch_size, seconds=seconds, rivals=rivals, from_idle=True)
    versions = {name: package_version(name) for name in RUNTIMES}
    results = []
    speedups = {}
    for case in with_progress(cases, lambda case: case.name):
        results.append(result := measure(case, setting, options))
        if result.passed:
            speedups[case.name] = speedup(result)
        write_measurements(json, results, setting, runtimes=versions, over_best_runtime=speedups)
    print_measurements(results, describe_setting(setting))
    rows = [[r.case, r.fastest(RUNTIMES), f"{speedup(r):.2f}×"] for r in results if r.passed]
    print_table(["case", "faster runtime", "frozen, over it"], rows, left=2)
    raise typer.Exit(0 if all(result.passed for result in results) else 1)


def main(
    filters: Filters = None,
    image_size: ImageSize = None,
    batch_size: int = 1,
    threads: Threads = None,
    bfloat16: BFloat16 = False,
    seconds: Seconds = 5,
    json: JsonPath = None,
):
    cases = list(filter(is_model, select(filters or (), timed=True)))
    if not cases:
        raise typer.BadParameter("the filters match no model")
    cases = resized(cases, image_size=parse_image_size(image_size))
    compare(
        cases, batch_size=batch_size, threads=threads, bfloat16=bfloat16, seconds=seconds, json=json
    )


if __name__ == "__main__":
    typer.run(main)
