"""Registers functions as `torch.ops.s2anet.*` operators, for autograd and torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A Library operator has a third of the call overhead of torch.library.custom_op, and does not
# import dynamo.
_LIBRARY = torch.library.Library("s2anet", "DEF")


def define_operator(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Register an operator and return its default overload.

    Args:
        schema: The operator's name and signature, in torch's schema syntax.
        kernel: The implementation, for all devices.
        fake: The implementation for fake tensors, which only allocates the outputs.
        backward: The autograd formula. It finds the tensor inputs in `ctx.saved_tensors` and the
            other inputs in `ctx.options`.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"s2anet::{name}", fake, lib=_LIBRARY)
    if backward:
        torch.library.register_autograd(
            f"s2anet::{name}", backward, setup_context=_save_inputs, lib=_LIBRARY
        )
    return getattr(torch.ops.s2anet, name).default


def raise_no_second_derivative(ctx: Any, *grads: Tensor) -> None:
    """Raise NotImplementedError. This is the autograd formula of every backward operator."""
    raise NotImplementedError("s2anet's ops have no second derivative")


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(value for value in inputs if isinstance(value, Tensor | None)))
    ctx.options = [value for value in inputs if not isinstance(value, Tensor | None)]
