"""Finding a network's linear head, and checking it against the network's own logits."""

from typing import Any

import torch
from torch import Tensor, nn

from farfield._utils.arrays import Array
from farfield.features.networks.layout import watching
from farfield.features.networks.network import Network


def linear_head(layer: nn.Module | None, embedding: Tensor, output: Tensor) -> tuple[Array, Array] | None:
    """The layer's weight (K, d) and bias (K,), if they turn `embedding` into the network's `output`.

    The output may be the logits, or their softmax or its logarithm.
    """
    if not isinstance(layer, nn.Linear | nn.Conv2d):
        return None
    weight = layer.weight.detach().flatten(1).float()
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach().float()
    output = output.flatten(1).float()
    if weight.shape[1] != embedding.shape[1] or output.shape != (len(embedding), len(weight)):
        return None
    logits = embedding @ weight.T + bias
    tolerance = 1e-3 * float(output.abs().max())
    forms = (logits, logits.log_softmax(1), logits.softmax(1))
    if any(torch.allclose(form, output, rtol=0, atol=tolerance) for form in forms):
        return weight.numpy().copy(), bias.numpy().copy()
    return None


def find_head(network: Network, images: Tensor) -> str | None:
    """The name of the linear layer that gives the network's output, if there is one."""
    layers = network.layers
    inputs: dict[str, Tensor] = {}

    def observe(name: str, arguments: Any, _output: Any) -> None:
        if isinstance(layers[name], nn.Linear | nn.Conv2d) and arguments and arguments[0].ndim > 1:
            inputs[name] = arguments[0].flatten(1).to(torch.float32, copy=True)

    with watching(network, observe):
        _, output = network.run(images)
    return next((name for name in reversed(inputs) if linear_head(layers[name], inputs[name], output)), None)
