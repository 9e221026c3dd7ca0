"""A user's own network: a function without arguments that returns a module and its transform."""

import torch
from torch import Tensor, nn

from farfield._utils.plugins import load_plugin, source_digest
from farfield.errors import InputError
from farfield.features.backbones.checkpoints import load_weights, read_checkpoint
from farfield.features.backbones.network import Network
from farfield.features.backbones.sources import (
    Source,
)


def load(source: Source) -> Network:
    digest = source_digest(source.name, source.folder)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # whatever it leaves random must be the same in every worker
        built = load_plugin(source.name, source.folder, digest)(**source.arguments)
    if not (
        isinstance(built, tuple)
        and len(built) == 2
        and isinstance(built[0], nn.Module)
        and callable(built[1])
    ):
        raise InputError(
            f"{source.name} must return a torch module and a function from a PIL image to a tensor."
        )
    module, transform = built
    if source.checkpoint:
        load_weights(module, read_checkpoint(source.checkpoint), source.checkpoint)

    def run(images: Tensor) -> tuple[Tensor | None, Tensor]:
        output = module(images)
        if not isinstance(output, Tensor):
            raise InputError(
                f"The network of {source.name} must return a tensor, not a {type(output).__name__}."
            )
        return output if output.ndim > 2 else None, output

    return Network(module.eval(), run, transform, source.name.partition(":")[2], {"source": digest})
