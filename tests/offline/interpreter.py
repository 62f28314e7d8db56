"""Spares Triton's interpreter work that changes no result."""

import dataclasses

import pytest
from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def _quick_interpreter(monkeypatch):
    # It repeats each integer operation in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)

    # It patches the language again for each call of a device function.
    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    modules = set()

    def once(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return patch(function)

    def fresh_launch(*args, **kwargs):
        modules.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)
