"""The parity rule for a whole model.

Rounding differences grow through a deep net with batch statistics, so the rule applies to each
block alone, on the input that plain PyTorch gives it. The whole eval output is checked besides.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from agrikern.ops.dispatch import record_choices, unrecorded
from agrikern.parity import rule
from agrikern.parity.case import randomize
from agrikern.parity.rule import Finding, Setting, Verdict
from agrikern.runtime.backend import strict, use_backend
from agrikern.swap import Frozen, accelerate, explain, freeze
from agrikern.swap.attach import network_of

OUTPUT_LIMIT = 1e-4  # for a whole model in fp32


def _blocks(model: nn.Module) -> list[str]:
    """The outermost accelerated blocks, looking inside any layer loop."""
    names: list[str] = []
    for name, kind in explain(model).accelerated.items():
        inside = any(outer == "" or name.startswith(f"{outer}.") for outer in names)
        if kind != "layer_loop" and not inside:
            names.append(name)
    return names


def _block_inputs(model: nn.Module, inputs: Sequence[Any], setting: Setting) -> dict[str, Any]:
    twin, seen = setting.module(model), dict[str, Any]()
    for name in _blocks(model):

        def keep(_: nn.Module, args: Any, name: str = name) -> None:
            seen.setdefault(name, tree_map_only(Tensor, lambda x: x.detach().clone(), args))

        twin.get_submodule(name).register_forward_pre_hook(keep)
    with use_backend("reference"), setting.forward_pass(), torch.no_grad():
        twin(*setting.inputs(inputs, channels_last=False))
    return seen


def _whole_output(model: nn.Module, inputs: Sequence[Any], setting: Setting) -> list[Finding]:
    def outputs(module: nn.Module) -> rule.Results:
        with unrecorded():  # later calls take a shorter path
            for _ in range(2):
                results = rule.run(
                    module, setting.inputs(inputs, channels_last=False), setting, None
                )
        return {name: y for name, y in results.items() if name.startswith("output ")}

    twin = setting.module(model)
    with rule.full_precision():
        with use_backend("reference"):
            reference = outputs(twin)
        return [
            Finding(f"the {kind} model's {name}", error, OUTPUT_LIMIT)
            for kind, module in (("accelerated", twin), ("frozen", freeze(twin)))
            for name, error in rule.errors(outputs(module), reference).items()
        ]


def check_blocks(model: nn.Module, inputs: Sequence[Any], setting: Setting) -> Verdict:
    """Findings for an accelerated model, in the order in which its blocks run."""
    arguments, generator = _block_inputs(model, inputs, setting), torch.Generator().manual_seed(0)

    def of_blocks(own_weights: bool) -> list[Finding]:
        findings = []
        for name, given in arguments.items():
            block = copy.deepcopy(model.get_submodule(name))
            if not own_weights:
                randomize(block, generator)
            label = f"{name or 'the model'} ({type(block).__name__})"
            verdict = rule.check(block, given, setting)
            findings += [f._replace(name=f"{label}: {f.name}") for f in verdict.findings]
        return findings

    findings = of_blocks(own_weights=False)
    if setting.mode == "inference" and setting.dtype is torch.float32:
        whole = _whole_output(model, inputs, setting)
        # A fault that only the model's own weights bring out is traced to its block too.
        findings += whole if Verdict(whole).passed else of_blocks(own_weights=True) + whole
    return Verdict(findings)


def assert_parity(model: nn.Module, example: Any, dtype: torch.dtype = torch.float32) -> None:
    """Raises AssertionError unless the fused kernels give what PyTorch gives for this model.

    It checks a copy, accelerated, on the model's device, at inference and in training. The message
    names the first block that differs, and by how much.
    """
    model = network_of(model)
    if isinstance(model, Frozen):
        raise TypeError(
            "model must be the original, not a frozen one; its frozen form is checked too"
        )
    if not (tensors := rule.float_tensors(example)):
        raise TypeError(f"example must be the model's input tensor, got {type(example).__name__}")
    device = next(model.parameters(), tensors[0]).device
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]), strict():
        twin = accelerate(copy.deepcopy(model).requires_grad_())
        with record_choices() as choices:
            for mode in ("inference", "training"):
                verdict = check_blocks(twin, [example], Setting(device, dtype, mode))
                if failure := next((f for f in verdict.findings if f.share > 1), None):
                    raise AssertionError(f"in {mode}, {failure}")
    if all(choice.side == "reference" for choice in choices):
        raise AssertionError(
            f"no fused kernel ran, so nothing was checked:\n{explain(twin, example)}"
        )
