"""Writes a detector as standard ONNX, and holds the file to the model in ONNX Runtime."""

import logging
import math
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.detect.extras import need_extra
from agrikern.detect.networks import (
    ONNX_INPUT,
    ONNX_OUTPUT,
    OnnxNetwork,
    check_takes_photos,
    onnx_metadata,
)
from agrikern.models import Detector, ModelError, load
from agrikern.models.letterboxing import as_input
from agrikern.runtime.copies import deep_copy
from agrikern.swap import restore

OPSET = 18  # the oldest that PyTorch's exporter writes without converting
MAX_BYTES = 2**31  # of a protobuf message
TOLERANCE = 1e-3  # norm-wise, for each of COLUMNS
LEAST_SCALE = 1e-3  # ONNX Runtime's sigmoid is off by 1e-7, however small its value
# Apart, since the centres' hundreds of pixels would hide any error in a score.
COLUMNS = {
    "centre": slice(0, 2),
    "size": slice(2, 4),
    "objectness": slice(4, 5),
    "class": slice(5, None),
}


class _Rows(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)[0]


def export_onnx(
    checkpoint: Detector | str | PathLike[str],
    out: str | PathLike[str],
    *,
    image_size: int | None = None,
) -> float:
    """Returns the largest error that the check found. If the check fails, `out` is untouched.

    The file takes any batch, and any multiples of the stride. `image_size` goes into its metadata.
    """
    need_extra("export")
    out = Path(out)
    if out.suffix.lower() != ".onnx":
        raise ValueError(f"out must end in .onnx, got {out}")
    if not out.parent.is_dir():
        raise ValueError(f"cannot write {out}: the folder {out.parent} does not exist")
    if not isinstance(checkpoint, Detector) and Path(checkpoint).suffix.lower() == ".onnx":
        raise ValueError(f"{checkpoint}: is exported already; give a checkpoint")
    source = deep_copy(checkpoint) if isinstance(checkpoint, Detector) else load(checkpoint)
    model = restore(source).cpu().float().eval().requires_grad_(False)
    check_takes_photos(model)
    if sum(x.nbytes for x in model.state_dict().values()) >= MAX_BYTES:
        raise ValueError("the weights take 2 GiB or more, which one ONNX file cannot hold")
    stride = int(model.stride.max())
    if image_size is None:
        image_size = math.ceil(model.image_size / stride) * stride
    if image_size < stride or image_size % stride:
        raise ValueError(f"the image size must be a multiple of {stride}, got {image_size}")

    graph = _traced(deep_copy(model).fuse(), stride)
    for key, value in onnx_metadata(model, image_size).items():
        graph.metadata_props.add(key=key, value=value)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as folder:
        candidate = Path(folder, out.name)
        with candidate.open("wb") as file:
            file.write(graph.SerializeToString())
            os.fsync(file.fileno())
        error = _checked(OnnxNetwork(candidate, device="cpu"), model)
        candidate.replace(out)
    return error


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It reports on its own internals, and on operators that no detector uses."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _layer_norm(
    x: Any,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    """Without a weight, as in SAC's filter, it is written out, since only then is it folded."""
    import onnxscript

    op: Any = onnxscript.opset18
    if weight is not None:
        return op.LayerNormalization(x, weight, bias, axis=-len(shape), epsilon=eps)[0]
    axes = op.Constant(value_ints=list(range(-len(shape), 0)))
    centred = op.Sub(x, op.ReduceMean(x, axes))
    variance = op.ReduceMean(op.Mul(centred, centred), axes)
    normal = op.Div(centred, op.Sqrt(op.Add(variance, op.Constant(value_float=eps))))
    return normal if bias is None else op.Add(normal, bias)


def _traced(model: Detector, stride: int) -> Any:
    """An onnx.ModelProto."""
    import onnxscript.optimizer
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    # The tracer takes a size of 1 for a constant, and equal sizes for one.
    example = torch.zeros(2, 3, 5 * stride, 7 * stride)
    sizes = {
        0: torch.export.Dim("batch"),
        2: stride * torch.export.Dim("cell_rows", min=2),
        3: stride * torch.export.Dim("cell_columns", min=2),
    }
    with _quiet_exporter():
        try:
            program: Any = torch.onnx.export(
                _Rows(model).eval(),
                (example,),
                input_names=[ONNX_INPUT],
                output_names=[ONNX_OUTPUT],
                dynamic_shapes=(sizes,),
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.layer_norm.default: _layer_norm},
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = " ".join(str(error.__cause__ or error).split())[:300]
            raise ModelError(f"the model cannot be exported for any image size: {reason}") from None
        # SAC's standardised filters become plain weights, which quantisers look for.
        onnxscript.optimizer.optimize(
            program.model, input_size_limit=MAX_BYTES, output_size_limit=MAX_BYTES
        )
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    proto = program.model_proto
    del proto.graph.value_info[:]  # shapes in the tracer's symbols, which runtimes infer anew
    axes = (
        (proto.graph.input[0], {2: "height", 3: "width"}),
        (proto.graph.output[0], {1: "count"}),
    )
    for value, names in axes:
        for axis, name in names.items():
            value.type.tensor_type.shape.dim[axis].dim_param = name
    return proto


def _rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def _checked(network: OnnxNetwork, model: Detector) -> float:
    """Against the unfolded model in plain PyTorch, at two shapes other than the traced one."""
    generator = torch.Generator().manual_seed(0)
    stride = network.stride
    shapes = ((1, network.image_size, network.image_size), (3, 6 * stride, 4 * stride))
    errors = []
    for batch, height, width in shapes:
        images = torch.randint(256, (batch, height, width, 3), generator=generator).byte()
        expected = model(as_input(images, torch.device("cpu")))[0].double()
        rows = network(images).rows
        if not expected.isfinite().all():
            raise ModelError("the model's own outputs are not finite, so no file was written")
        for name, columns in COLUMNS.items():
            scale = _rms(expected[..., columns]).clamp(min=LEAST_SCALE)
            error = float(_rms(rows[..., columns] - expected[..., columns]) / scale)
            if not error <= TOLERANCE:
                raise ModelError(
                    f"in ONNX Runtime at {width}×{height}, the {name} values are off by "
                    f"{error:.1e}, and {TOLERANCE:.0e} is allowed, so no file was written"
                )
            errors.append(error)
    return max(errors)
