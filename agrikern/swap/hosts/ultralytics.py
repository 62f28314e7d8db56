"""ultralytics' `YOLO` object holds the network, and rebuilds or copies it for each job."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from agrikern.recognize.matchers.anchor_free import ONE_TO_ONE, branch_prefixes

TRAINING_STARTS = "on_pretrain_routine_end"


def is_facade(model: nn.Module) -> bool:
    return {"callbacks", "predictor", "trainer"} <= vars(model).keys()


def set_training_callback(facade: Any, callback: Callable[[Any], None], wanted: bool) -> None:
    """The trainer builds its own model. Its DDP workers get the callback too, by its name."""
    others = [other for other in facade.callbacks[TRAINING_STARTS] if other is not callback]
    facade.callbacks[TRAINING_STARTS] = [*others, callback] if wanted else others
    facade.predictor = None  # it holds a copy of the network as it was


def with_network(facade: Any, network: nn.Module) -> Any:
    """Another `YOLO` object with this one's settings and callbacks, around `network`."""
    twin: Any = object.__new__(type(facade))
    vars(twin).update(
        {name: copy.copy(x) if isinstance(x, dict) else x for name, x in vars(facade).items()},
        callbacks={event: list(functions) for event, functions in facade.callbacks.items()},
        predictor=None,
        trainer=None,
        ckpt={name: x for name, x in (facade.ckpt or {}).items() if not isinstance(x, nn.Module)},
    )
    twin.model = network
    return twin


def _dual_heads(network: nn.Module) -> list[Any]:
    return [block for block in network.modules() if ONE_TO_ONE in branch_prefixes(block)]


def drop_unread_branches(network: nn.Module) -> None:
    """A dual head runs both its sets of branches, and decodes one. Its `fuse()` drops the other.

    Before 8.4 it cannot run without either.
    """
    for head in _dual_heads(network):
        if hasattr(head, "forward_head") and len(branch_prefixes(head)) == 2:
            head.fuse()


def drop_selection(network: nn.Module) -> None:
    """Leaves each dual head the branches that it decodes, and has it return every cell.

    An end-to-end head ranks its boxes, and rounding reorders near ties, so no two runs of it can be
    compared.
    """
    drop_unread_branches(network)
    for head in _dual_heads(network):
        if branch_prefixes(head) == (ONE_TO_ONE,):
            for name in [name for name in head._modules if name.startswith(ONE_TO_ONE)]:
                head._modules[name.removeprefix(ONE_TO_ONE)] = head._modules[name]
                head._modules[name] = None
