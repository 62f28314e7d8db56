"""The parity rule for a whole model.

Rounding differences grow through a deep net with batch statistics, so the rule applies to each
block alone, on the input that plain PyTorch gives it. The whole model is checked besides: its
eval output against PyTorch's, and its later training steps against its first.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from agrikern.ops.dispatch import record_choices
from agrikern.parity import rule
from agrikern.parity.case import randomize
from agrikern.parity.runs import Results, Setting, outputs_of, restoring_buffers, varied
from agrikern.parity.verdict import Finding, Verdict
from agrikern.runtime.backend import current_backend, strict, use_backend
from agrikern.runtime.copies import deep_copy
from agrikern.swap import Frozen, accelerate, explain, freeze
from agrikern.swap.attach import network_of
from agrikern.swap.hosts.ultralytics import drop_selection
from agrikern.testing.conditioning import stop_dropping, tame_growth

OUTPUT_LIMIT = 1e-4  # for a whole model in fp32
DEEP = 16  # so many BNs with batch statistics grow rounding differences past the rule's cap


def _blocks(model: nn.Module, setting: Setting) -> list[str]:
    """The outermost accelerated blocks, looking inside a layer loop or a deep net in training."""
    norms = sum(isinstance(part, nn.BatchNorm2d) for part in model.modules())
    is_deep = setting.mode == "training" and norms >= DEEP
    names: list[str] = []
    for name, kind in explain(model).accelerated.items():
        inside = any(outer == "" or name.startswith(f"{outer}.") for outer in names)
        if kind != "layer_loop" and not inside and not (name == "" and is_deep):
            names.append(name)
    return names


def _block_inputs(model: nn.Module, inputs: Sequence[Any], setting: Setting) -> dict[str, Any]:
    twin = setting.module(model)
    seen = dict[str, Any]()
    for name in _blocks(model, setting):

        def keep(_: nn.Module, args: Any, name: str = name) -> None:
            seen.setdefault(name, tree_map_only(Tensor, lambda x: x.detach().clone(), args))

        twin.get_submodule(name).register_forward_pre_hook(keep)
    with use_backend("reference"), setting.forward_pass(), torch.no_grad():
        twin(*setting.inputs(inputs, channels_last=False))
    return seen


def forcing_kernels(setting: Setting) -> AbstractContextManager[object]:
    """Under "auto", small GPU calls go to PyTorch, which would leave our kernels unchecked."""
    is_free = setting.device.type == "cuda" and current_backend() == "auto"
    return use_backend("gpu") if is_free else nullcontext()


def _whole_output(model: nn.Module, inputs: Sequence[Any], setting: Setting) -> list[Finding]:
    """Every call at inference, live and frozen. In fp32 it is held to PyTorch's own output."""
    if setting.dtype is not torch.float32:
        findings = rule.check(model, inputs, setting, freeze=freeze).findings
        return [f._replace(name=f"the whole model's {f.name}") for f in findings]

    def outputs(module: nn.Module, values: Sequence[Any]) -> Results:
        values = setting.inputs(values, channels_last=False)
        return outputs_of(rule.run(module, values, setting, None))

    twin = setting.module(model)
    turns = (inputs, varied(inputs))
    findings = []
    with rule.full_precision():
        with use_backend("reference"):
            references = [outputs(twin, values) for values in turns]
        for form, module in (("live", twin), ("frozen", freeze(twin))):
            for index in range(setting.calls):
                errors = rule.errors(outputs(module, turns[index % 2]), references[index % 2])
                call = f"call {index + 1}, {form}"
                findings += [
                    Finding(f"the whole model's {name}", error, OUTPUT_LIMIT, call)
                    for name, error in errors.items()
                ]
    return findings


def _whole_step(model: nn.Module, inputs: Sequence[Any], setting: Setting) -> list[Finding]:
    """A training step that runs a cached plan, or a replay, must repeat the first step."""
    twin = setting.module(model)
    device = setting.device

    def step(values: Sequence[Any]) -> Results:
        values = setting.inputs(values, channels_last=False)
        twin.zero_grad()
        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),  # for dropout
            restoring_buffers(twin),
        ):
            with setting.forward_pass():
                outputs = rule.float_tensors(twin(*values))
            ends = [y for y in outputs if y.requires_grad]
            torch.autograd.backward(ends, [y.detach().sin() for y in ends])
            groups = {
                "output": outputs,
                "gradient": [p.grad for p in twin.parameters() if p.grad is not None],
                "statistics": list(twin.buffers()),
            }
            return {
                name: torch.cat([x.detach().flatten().float() for x in tensors])
                for name, tensors in groups.items()
                if tensors
            }

    # cuDNN's backward pass does not repeat bit for bit, so some rounding is allowed.
    allowed = max(OUTPUT_LIMIT, 8 * torch.finfo(setting.dtype).eps)
    turns = (inputs, varied(inputs))
    findings = []
    with rule.full_precision(), forcing_kernels(setting):
        first = step(inputs)
        # Where fp16 gradients overflow, a loss scaler would skip the step.
        first = {name: x for name, x in first.items() if x.isfinite().all()}
        for index in range(1, setting.calls + 1):
            results = step(turns[index % 2])
            if index % 2 == 0:
                call = f"call {index + 1}, against call 1"
                findings += [
                    Finding(f"the whole model's {name}", error, allowed, call)
                    for name, error in rule.errors(results, first).items()
                ]
    return findings


def check_model(model: nn.Module, inputs: Sequence[Any], setting: Setting) -> Verdict:
    """Findings for an accelerated model, in the order in which its blocks run."""
    if setting.mode == "inference":
        model = deep_copy(model)
        drop_selection(model)
    arguments = _block_inputs(model, inputs, setting)
    generator = torch.Generator().manual_seed(0)

    def of_blocks(own_weights: bool) -> list[Finding]:
        findings = []
        for name, given in arguments.items():
            block = deep_copy(model.get_submodule(name))
            if not own_weights:
                randomize(block, generator)
                tame_growth(block, given)
            stop_dropping(block)
            label = f"{name or 'the model'} ({type(block).__name__})"
            with forcing_kernels(setting):
                verdict = rule.check(block, given, setting, freeze=freeze)
            findings += [f._replace(name=f"{label}: {f.name}") for f in verdict.findings]
        return findings

    findings = of_blocks(own_weights=False)
    if setting.mode == "inference":
        whole = _whole_output(model, inputs, setting)
        # A fault that only the model's own weights bring out is traced to its block too.
        findings += whole if Verdict(whole).passed else of_blocks(own_weights=True) + whole
    else:
        findings += _whole_step(model, inputs, setting)
    return Verdict(findings)


def assert_parity(model: nn.Module, example: Any, dtype: torch.dtype = torch.float32) -> None:
    """Raises AssertionError unless the fused kernels give what PyTorch gives for this model.

    It checks a copy, accelerated, on the model's device, at inference and in training. The message
    names the first block that differs, in which call and by how much. An inconclusive check raises
    too.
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
        twin = accelerate(deep_copy(model).requires_grad_())
        with record_choices() as choices:
            for mode in ("inference", "training"):
                verdict = check_model(twin, [example], Setting(device, dtype, mode))
                if not verdict.passed:
                    raise AssertionError(f"in {mode}, {verdict.cause}")
    if all(choice.backend == "reference" for choice in choices):
        raise AssertionError(
            f"no fused kernel ran, so nothing was checked:\n{explain(twin, example)}"
        )
