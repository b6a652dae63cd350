"""Replacement of modules by subclasses that compute the same function."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

from torch import fx, nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def convert_module(module: nn.Module, module_type: type[ModuleT]) -> ModuleT:
    """Return a `module_type` instance that shares the parameters, buffers and hooks of `module`.

    No constructor runs, so no random numbers are drawn.
    """
    converted = module_type.__new__(module_type)
    vars(converted).update(vars(module))
    return converted


def replace_modules(
    model: nn.Module, module_type: type[nn.Module], predicate: Callable[[nn.Module], bool]
) -> None:
    """Replace each submodule of `model` that satisfies `predicate` with a `module_type` instance.

    State-dict keys and the identity and order of parameters do not change.
    """
    # Cached so that a module registered under two names stays shared.
    convert = cache(partial(convert_module, module_type=module_type))
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and predicate(module):
            model.set_submodule(name, convert(module))


class FxLeafMixin(nn.Module):
    """Mixin that makes torch.fx record one `call_module` node, as it does for `nn.Conv2d`.

    mmengine's `efficient_conv_bn_eval` finds the convolutions to fuse by those nodes.
    """

    def forward(self, input: Any) -> Any:
        if isinstance(input, fx.Proxy):
            tracer: Any = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {})
        return super().forward(input)
