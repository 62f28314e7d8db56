"""Where YOLOv7's own scripts lose speed or leave weights untrained, for `explain` to point out."""

import inspect

from torch import nn

from agrikern.recognize.modules import has_layer_loop

# What YOLOv7's train.py collects besides `weight` and `bias`: attributes of children so named.
YOLOV7_OWNERS = ("im", "imc", "imb", "imo", "ia", "attn", "rbr_dense")
YOLOV7_PREFIXES = (
    "implicit",
    "logit_scale",
    "q_bias",
    "v_bias",
    "relative_position_bias_table",
    "weight_rbr_",
    "vector",
)
SHOWN = 6  # names


def _is_yolov7(block: nn.Module) -> bool:
    """Its layer loop alone asks whether the model is traced."""
    method = getattr(type(block), "forward_once", None)
    return inspect.isfunction(method) and "traced" in inspect.unwrap(method).__code__.co_names


def untrained_by_yolov7(model: nn.Module) -> list[str]:
    def is_collected(*path: str) -> bool:
        owned = any(name in YOLOV7_OWNERS for name in path[-3:-1])
        return path[-1] in ("weight", "bias") or (owned and path[-1].startswith(YOLOV7_PREFIXES))

    return [
        name
        for name, p in model.named_parameters()
        if p.requires_grad and not is_collected(*name.split("."))
    ]


def notes(model: nn.Module) -> list[str]:
    found = []
    blocks = list(model.modules())
    is_yolov7 = any(map(_is_yolov7, blocks))
    if is_yolov7:
        found.append(
            "YOLOv7's detect.py and test.py trace the model by default, and a trace runs no fused "
            "kernel. Pass --no-trace, as `agrikern run` does."
        )
    # Blocks without a detector around them may be on their way into any host.
    has_implicit_layers = any({"ia", "im"}.issubset(block._modules.keys()) for block in blocks)
    is_yolov7 |= has_implicit_layers or not any(map(has_layer_loop, blocks))
    if is_yolov7 and (names := untrained_by_yolov7(model)):
        more = f" and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
        found.append(
            "YOLOv7's train.py builds its optimiser from attribute names, so it never trains "
            f"{', '.join(names[:SHOWN])}{more}. Append them to its pg0."
        )
    return found
