"""A user's own network: a function that returns a module and its transform."""

import torch
from torch import Tensor, nn

from farfield._utils.plugins import source_digest
from farfield.errors import InputError
from farfield.features.networks.checkpoints import load_weights, read_checkpoint, select_weights
from farfield.features.networks.factory_modules import FactoryModules
from farfield.features.networks.network import Network
from farfield.features.networks.sources import Source


def load(source: Source) -> Network:
    """Call the user's factory, and load the checkpoint into its module if the source has one."""
    digest = source_digest(source.name, source.folder)
    modules = FactoryModules(source.name, source.folder)
    with modules.active(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # whatever it leaves random must be the same in every worker
        built = modules.function(digest)(**source.arguments)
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
    module.cpu()  # where it is checked and probed, on every machine alike
    entry = None
    notes = []
    if source.checkpoint:
        weights = select_weights(read_checkpoint(source.checkpoint), module, source.weights)
        entry = weights.entry
        notes = load_weights(module, weights, _removed_head(module))

    def run(images: Tensor) -> tuple[Tensor | None, Tensor]:
        output = module(images)
        if not isinstance(output, Tensor):
            raise InputError(
                f"The network of {source.name} must return a tensor, not a {type(output).__name__}."
            )
        return output if output.ndim > 2 else None, output

    module.eval()  # an override of `train` may return nothing
    return Network(
        module=module,
        run=run,
        transform=transform,
        architecture=source.name.partition(":")[2],
        preprocessing={"source": digest},
        default_embedding="the network's output",
        entry=entry,
        notes=notes,
        code_files=modules.files,
    )


def _removed_head(module: nn.Module) -> list[str]:
    """List the last layer's name if it is `Identity`. The checkpoint may still hold its weights."""
    return [name for name, layer in list(module.named_modules())[-1:] if isinstance(layer, nn.Identity)]
