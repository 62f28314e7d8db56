"""Times frozen detectors beside OpenVINO and ONNX Runtime, interleaved in one process.

    python bench/rivals.py [FILTER...] [--batch-size N] [--bfloat16] [--json FILE]

Each rival gets the same model, BN folded, in ONNX, with its decoded rows as the only output.
In bfloat16 only OpenVINO runs, and it stays in fp32 on a CPU without that dot product.
"""

import os
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from agrikern.cli.bench import print_measurements
from agrikern.cli.output import Filters, JsonPath, write_json
from agrikern.parity.rule import Setting
from agrikern.testing.catalog import is_model, select
from agrikern.testing.models import OUTPUT_LIMIT
from agrikern.timing.bench import Options, measure

os.environ.setdefault("CI", "true")  # OpenVINO sends no usage statistics under CI


class Rows(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        return self.model(image)[0]


def rivals(work):
    import onnxruntime
    import openvino

    bfloat16 = work.setting.dtype is torch.bfloat16
    work = replace(work, setting=Setting(mode="inference"))  # OpenVINO converts it itself
    model, (image,) = Rows(work.baseline(channels_last=False)).eval(), work.inputs
    threads, array = torch.get_num_threads(), image.numpy()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(
            model, (image,), path, input_names=["image"], external_data=False, verbose=False
        )
        config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
        }
        compiled = openvino.Core().compile_model(
            path, "CPU", config | {"INFERENCE_NUM_THREADS": threads}
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its workers still spin between operators, but not on into the next rival's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    request = compiled.create_infer_request()
    runs = {
        "openvino": lambda: request.infer(array, share_inputs=True, share_outputs=True)[0],
        "onnxruntime": lambda: session.run(None, {"image": array})[0],
    }
    if bfloat16:
        del runs["onnxruntime"]
    with torch.no_grad():
        expected = model(image)
    for name, run in runs.items():
        error = float((torch.from_numpy(run()) - expected).norm() / expected.norm())
        if not error <= (16 * torch.finfo(torch.bfloat16).eps if bfloat16 else OUTPUT_LIMIT):
            raise RuntimeError(f"{name} differs from agrikern by {error:.1e}")
    return runs


def main(
    filters: Filters = None,
    batch_size: int = 1,
    bfloat16: bool = False,
    seconds: Annotated[float, typer.Option(help="Least time spent on each model.")] = 20,
    json: JsonPath = None,
):
    options = Options(batch_size, seconds=seconds, rivals=rivals)
    cases = filter(is_model, select(filters or (), timed=True))
    dtype = "bfloat16" if bfloat16 else "float32"
    setting = Setting(dtype=getattr(torch, dtype), mode="inference")
    results = [measure(case, setting, options) for case in cases]
    print_measurements(results, f"{torch.get_num_threads()} threads, {dtype}")
    for result in results:
        for rival in sorted({"openvino", "onnxruntime"} & result.milliseconds.keys()):
            ratio = result.milliseconds[rival] / result.milliseconds["frozen"]
            print(f"{result.case}: frozen is {ratio:.2f}× {rival}")
    write_json(json, device="cpu", dtype=dtype, results=list(map(asdict, results)))


if __name__ == "__main__":
    typer.run(main)
