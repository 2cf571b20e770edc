"""Where a mixture of experts keeps its experts and its routers."""

from torch import nn


def stacks_in(model: nn.Module) -> dict[str, nn.Parameter]:
    """transformers fuses a layer's experts into 3-D parameters, with a matrix for each. A convolution's are 3-D too."""
    return {
        name: parameter
        for prefix, module in model.named_modules()
        if "Experts" in type(module).__name__
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if parameter.ndim == 3
    }


def routers_in(model: nn.Module) -> dict[str, nn.Module]:
    return {
        f"{prefix}.{name}": child
        for prefix, module in model.named_modules()
        for name, child in module.named_children()
        if name == "router" or (name == "gate" and hasattr(module, "experts"))
    }
