"""Anchored networks, which see [r, x - r]: an anchor r, and the image's difference from it.

`sensitivity` measures how any classifier, anchored or not, responds to perturbed input.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from farfield.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Prediction:
    """The result of `Anchored.predict`. `logits` (N, K) and `embedding` (N, d) are means over the anchors.

    `uncertainty` (N,) is the standard deviation of sigmoid(logits) over the anchors, averaged over classes.
    """

    logits: Tensor
    embedding: Tensor
    uncertainty: Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device, without waiting for the work that is queued on a GPU."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def draw_anchors(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Pair each image with another of its batch. With shuffled batches, that is a draw from the train set.

    Parameters
    ----------
    images
        A batch of shape (N, C, H, W). The result has the same shape.
    generator
        A generator on the CPU, in place of torch's global one.

    Examples
    --------
    >>> draw_anchors(torch.tensor([1.0, 2.0]).view(2, 1, 1, 1)).flatten().tolist()
    [2.0, 1.0]
    """
    return images[send(draw_partners(len(images), generator), images.device)]


def draw_partners(count: int, generator: torch.Generator | None = None) -> Tensor:
    """Draw, on the CPU, the position (N,) in its batch of each image's anchor."""
    order = torch.randperm(count, generator=generator)
    partner = torch.empty_like(order)
    partner[order] = order.roll(1)
    return partner


class Anchored(nn.Module):
    """Wraps a timm network, whose first convolution it widens in place from [W] to [W, W].

    So at first it computes exactly the original network, for any anchor. In training mode each image gets
    a fresh anchor, and some anchors are masked. In evaluation mode it uses the anchors of `set_anchors`.

    Parameters
    ----------
    network
        A network whose first layer is an ordinary convolution. `predict` needs timm's interface too.
    alpha
        The fraction of the anchors that is masked in training, from 0 to 1.
    masking
        `"batch"` masks whole batches at even intervals, and `"sample"` masks that fraction of every batch.

    Examples
    --------
    >>> import timm
    >>> model = Anchored(timm.create_model("test_resnet", num_classes=5), alpha=0.2)
    >>> images = torch.randn(8, 3, 32, 32)
    >>> model(images).sum().backward()
    >>> model.set_anchors(images[:3])
    >>> model.eval().predict(images).uncertainty.shape
    torch.Size([8])
    """

    anchors: Tensor
    batches_seen: Tensor
    _step: int | None = None  # `batches_seen` on the host, since reading it from a GPU waits for that GPU

    def __init__(
        self, network: nn.Module, alpha: float = 0.0, masking: Literal["batch", "sample"] = "batch"
    ) -> None:
        super().__init__()
        if not 0 <= alpha <= 1 or masking not in ("batch", "sample"):
            raise InputError(
                f"alpha must lie in [0, 1] and masking be 'batch' or 'sample', not {alpha} and {masking!r}."
            )
        _widen_first_layer(network)
        self.network: Any = network
        self.alpha, self.masking = alpha, masking
        self.register_buffer("anchors", torch.empty(0))
        self.register_buffer("batches_seen", torch.zeros((), dtype=torch.int64))
        self.register_load_state_dict_pre_hook(_prepare_to_load)  # type: ignore[no-untyped-call]

    def set_anchors(self, images: Tensor) -> None:
        """Fix the anchors of inference: preprocessed train images of shape (A, C, H, W)."""
        if images.ndim != 4 or not len(images):
            raise InputError(f"Anchors must have the shape (A, C, H, W), not {tuple(images.shape)}.")
        self.anchors = images.detach().to(self.batches_seen.device).clone()

    def forward(self, images: Tensor, anchors: Tensor | None = None, kept: Tensor | None = None) -> Tensor:
        """Compute the logits (N, K) of normalised images (N, C, H, W).

        `anchors`, either one or one for each image, replace the drawn or the fixed ones. In training,
        `kept` replaces the masks that `draw_kept` would give. With both, nothing is copied from the host.
        """
        if anchors is None and not self.training:
            return torch.stack([self.network(view) for view in self.views(images)]).mean(0)
        anchors = draw_anchors(images) if anchors is None else anchors.expand_as(images)
        shown = anchors * self._unmasked(images, kept) if self.training else anchors
        logits: Tensor = self.network(torch.cat([shown, images - anchors], 1))
        return logits

    def views(self, images: Tensor) -> list[Tensor]:
        """Build the network's input (N, 2C, H, W) under each fixed anchor."""
        if not self.anchors.numel():
            raise InputError(
                "Inference needs fixed anchors. Call `set_anchors` with a few train images first."
            )
        return [torch.cat([anchor.expand_as(images), images - anchor], 1) for anchor in self.anchors]

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        """Predict images (N, C, H, W) under every fixed anchor, in evaluation mode.

        No image's result depends on the others.
        """
        was_training = self.training
        self.eval()
        try:
            maps = [self.network.forward_features(view) for view in self.views(images)]
            logits = torch.stack([self.network.forward_head(last_map) for last_map in maps])
            embeddings = torch.stack(
                [self.network.forward_head(last_map, pre_logits=True) for last_map in maps]
            )
        finally:
            self.train(was_training)
        spread = logits.sigmoid().std(0, correction=int(len(logits) > 1)).mean(1)
        return Prediction(logits.mean(0), embeddings.mean(0), spread)

    def draw_kept(self, count: int, step: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw, on the CPU, which anchors (N,) stay unmasked in the training step after `step` others."""
        # Counting what is due so far spreads the masks evenly, for any alpha and any batch size.
        per_step = self.alpha * (count if self.masking == "sample" else 1)
        due = math.floor((step + 1) * per_step + 1e-9) - math.floor(step * per_step + 1e-9)
        if self.masking == "sample":
            return torch.randperm(count, generator=generator) >= due
        return torch.full((count,), not due)

    def _unmasked(self, images: Tensor, kept: Tensor | None) -> Tensor:
        """Count a training step, and return a factor for its anchors: 1 to keep one, and 0 to mask it."""
        if kept is None:
            self._step = int(self.batches_seen) if self._step is None else self._step
            kept = send(self.draw_kept(len(images), self._step), images.device)
        if self._step is not None:
            self._step += 1
        self.batches_seen += 1
        return kept.to(images.dtype).view(-1, 1, 1, 1)


def _widen_first_layer(network: nn.Module) -> None:
    """Double the input channels of the first convolution in place, from [W] to [W, W]."""
    declared = getattr(network, "pretrained_cfg", {}).get("first_conv") or ()
    names = [declared] if isinstance(declared, str) else declared
    layers = dict(network.named_modules())
    convolutions = [layer for layer in layers.values() if isinstance(layer, nn.Conv2d)]
    for layer in [layers[name] for name in names if name in layers] or convolutions[:1] or [None]:
        if not isinstance(layer, nn.Conv2d) or layer.groups != 1:
            raise InputError("Anchoring needs a network whose first layer is an ordinary convolution.")
        layer.weight = nn.Parameter(layer.weight.detach().repeat(1, 2, 1, 1))
        layer.in_channels *= 2


def _prepare_to_load(module: Anchored, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Resize the anchors to those of the state that is being loaded, and drop the cached step count."""
    module._step = None
    if f"{prefix}anchors" in state:
        module.anchors = module.anchors.new_empty(state[f"{prefix}anchors"].shape)


@torch.no_grad()
def sensitivity(
    classify: Callable[[Tensor], Tensor],
    images: Tensor,
    targets: Tensor,
    *,
    strengths: int = 20,
    directions: int = 10,
    seed: int = 0,
) -> "pd.DataFrame":
    """Measure a classifier's entropy and accuracy as its input is pushed in random directions.

    Parameters
    ----------
    classify
        Gives the logits (n, K) of images (n, C, H, W).
    images, targets
        Normalised images (N, C, H, W), and their class indices (N,) on the CPU.
    strengths
        How many evenly spaced strengths from 0 to 1 to try.
    directions
        How many directions to try. Each is standard normal in normalised pixels, and is the same for every
        image.
    seed
        Seeds the directions.

    Returns
    -------
    DataFrame
        The mean `entropy`, in nats, and the `accuracy`, for each `direction` and `strength`.

    Examples
    --------
    >>> images, targets = 9 * torch.eye(2).view(2, 2, 1, 1), torch.arange(2)
    >>> sensitivity(nn.Flatten(), images, targets, strengths=3, directions=1)["accuracy"].tolist()
    [1.0, 1.0, 1.0]
    """
    import pandas as pd

    generator, rows = torch.Generator().manual_seed(seed), []
    for direction in range(directions):
        push = torch.randn(images.shape[1:], generator=generator).to(images)
        for strength in torch.linspace(0, 1, strengths, dtype=torch.float64).tolist():
            logits = (
                torch.cat([classify(batch + strength * push) for batch in images.split(25)]).cpu().double()
            )
            entropy = torch.special.entr(logits.softmax(1)).sum(1).mean()
            rows.append(
                (direction, strength, float(entropy), float((logits.argmax(1) == targets).double().mean()))
            )
    return pd.DataFrame(rows, columns=["direction", "strength", "entropy", "accuracy"])
