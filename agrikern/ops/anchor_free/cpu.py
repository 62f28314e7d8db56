from torch import Tensor

from agrikern.ops.anchor_free.arguments import FORMS, Decoding, Level
from agrikern.runtime import native


def forward(maps: Level, how: Decoding, logits: Level, decoded: Tensor) -> None:
    """One level. `logits` and `decoded` are its cells of contiguous results."""
    dtype = decoded.dtype
    bins = native.floats(how.bins)
    stride = native.floats(how.stride)
    native.call(
        "decode_cells",
        *(native.view(x, dtype) for x in maps),
        (
            native.dense_floats(bins),
            native.dense_floats(stride),
            FORMS.index(how.form),
            *how.keypoints,
        ),
        *(0 if y is None else native.address(y, dtype) for y in (*logits, decoded)),
        decoded.stride(1),
    )
