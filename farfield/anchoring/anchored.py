"""A network that sees [r, x - r]: an anchor r, and the image's difference from it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from farfield.errors import InputError


@dataclass(frozen=True)
class Prediction:
    """`logits` (N, K) and `embedding` (N, d) are means over the anchors.

    `uncertainty` (N,) is the deviation of sigmoid(logits) over the anchors, averaged over the classes.
    """

    logits: Tensor
    embedding: Tensor
    uncertainty: Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device, without waiting for the work that is queued on a GPU."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def draw_anchors(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Another image of the batch for each image. With shuffled batches, that is a draw from the train set."""
    order = torch.randperm(len(images), generator=generator)
    partner = torch.empty_like(order)
    partner[order] = order.roll(1)
    return images[send(partner, images.device)]


class Anchored(nn.Module):
    """Wraps a timm network, whose first convolution it widens in place from [W] to [W, W].

    So at first it computes exactly the original network, for any anchor. In training mode each image gets
    a fresh anchor, and a share `alpha` of the anchors is masked: whole batches at even intervals, or with
    `masking="sample"` that share of every batch. In evaluation mode it uses the anchors of `set_anchors`.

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

    def forward(self, images: Tensor, anchors: Tensor | None = None) -> Tensor:
        """Logits for normalised images. `anchors`, one or one for each image, replace the usual ones."""
        if anchors is None and not self.training:
            return torch.stack([self.network(view) for view in self.views(images)]).mean(0)
        anchors = draw_anchors(images) if anchors is None else anchors.expand_as(images)
        shown = anchors * self._unmasked(images) if self.training else anchors
        logits: Tensor = self.network(torch.cat([shown, images - anchors], 1))
        return logits

    def views(self, images: Tensor) -> list[Tensor]:
        """The network's input under each fixed anchor."""
        if not self.anchors.numel():
            raise InputError(
                "Inference needs fixed anchors. Call `set_anchors` with a few train images first."
            )
        return [torch.cat([anchor.expand_as(images), images - anchor], 1) for anchor in self.anchors]

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        """Predict under every fixed anchor, in evaluation mode. No image's result depends on the others."""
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

    def _unmasked(self, images: Tensor) -> Tensor:
        """1 for each image that keeps its anchor in this step, and 0 for each that does not."""
        step = int(self.batches_seen) if self._step is None else self._step
        self._step = step + 1
        self.batches_seen += 1
        # Counting what is due so far spreads the masks evenly, for any alpha and any batch size.
        per_step = self.alpha * (len(images) if self.masking == "sample" else 1)
        due = math.floor((step + 1) * per_step + 1e-9) - math.floor(step * per_step + 1e-9)
        kept = torch.randperm(len(images)) >= due if self.masking == "sample" else torch.tensor([not due])
        return send(kept, images.device).to(images.dtype).view(-1, 1, 1, 1)


def _widen_first_layer(network: nn.Module) -> None:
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
    module._step = None
    if f"{prefix}anchors" in state:
        module.anchors = module.anchors.new_empty(state[f"{prefix}anchors"].shape)
