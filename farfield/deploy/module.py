"""An exported detector as a torch module."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from farfield._utils.arrays import Array, squared_norms
from farfield.detectors.fusion import Fusion
from farfield.detectors.gaussians import Gaussians
from farfield.detectors.outlier_probe import GAIN, ONSET, SHARPNESS, OutlierProbe
from farfield.errors import InputError
from farfield.features.extraction.devices import autocast_in, computing_in


class DetectorModule(nn.Module):
    """Gives one score for each input. Those below `threshold` are out of distribution.

    The network runs in the study's `precision`, whatever torch's flags and autocast say outside it. Once it
    is compiled or exported, the flags for TF32 do apply.
    """

    threshold: Tensor

    def __init__(
        self,
        embedder: nn.Module | None,
        scorer: nn.Module,
        threshold: float,
        rebuild: Callable[[], "DetectorModule"],
        precision: str,
    ) -> None:
        super().__init__()
        self._precision = precision
        self.embedder, self.scorer, self._rebuild = embedder, scorer, rebuild
        self.register_buffer("threshold", torch.tensor(threshold, dtype=torch.float64))
        self.requires_grad_(False).eval()

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle or copy it by loading the network again, since its closures refer to this one's layers."""
        return _restore, (self._rebuild, self.state_dict())

    def train(self, mode: bool = True) -> "DetectorModule":
        """Stay in evaluation mode inside a model that trains, or batch norm would drift from the fit."""
        return super().train(False)

    def forward(self, inputs: Tensor, *inner: Tensor) -> Tensor:
        """Score a batch. Without a backbone, `fused` takes the inner layer's rows after the embeddings."""
        layers = (inputs, *inner)
        if self.embedder:
            # A compiled graph can set no flag, and cannot take the lock that keeps other threads' hooks out.
            context = autocast_in if torch.compiler.is_compiling() else computing_in
            with context(self._precision, inputs.device):
                layers = self.embedder(inputs)
        scores: Tensor = self.scorer(*layers)
        return scores


def _restore(rebuild: Callable[[], DetectorModule], state: Mapping[str, Tensor]) -> DetectorModule:
    module = rebuild().to(state["threshold"].device)
    module.load_state_dict(state, assign=True)
    return module


class MahalanobisScore(nn.Module):
    """Scores rows by `md`, `rmd` or `mmd`. It works in float64, which the fit's small eigenvalues need."""

    def __init__(self, variant: str, fit: Gaussians, whitening: Gaussians | None) -> None:
        super().__init__()
        self._variant, self._beta, self._whitens = variant, fit.beta, whitening is not None
        arrays = {
            "mean": fit.mean,
            "within": fit.within_factor,
            "total": fit.total_factor,
            "centres": fit.centres,
        }
        arrays["half_norms"] = squared_norms(fit.centres) / 2
        if whitening:
            arrays |= {
                "first_mean": whitening.mean,
                "first_total": whitening.total_factor[:, : whitening.total_rank],
            }
        for name, values in arrays.items():
            self.register_buffer(name, torch.tensor(values))

    def forward(self, rows: Tensor) -> Tensor:
        to_class, to_mean = self.distances(rows)
        return {"md": -to_class, "mmd": -to_mean, "rmd": to_mean - to_class}[self._variant]

    def distances(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the squared Mahalanobis distances (N,) to the nearest class, and to the overall mean."""
        fit = dict(self.named_buffers())
        centred = self._centred(rows)
        whitened = centred @ fit["within"]
        to_class = (whitened - fit["centres"][self._nearest(whitened)]).square().sum(1)
        return to_class, (centred @ fit["total"]).square().sum(1)

    def nearest_class(self, rows: Tensor) -> Tensor:
        return self._nearest(self._centred(rows) @ self.get_buffer("within"))

    def _nearest(self, whitened: Tensor) -> Tensor:
        return (whitened @ self.get_buffer("centres").T - self.get_buffer("half_norms")).argmax(1)

    def _centred(self, rows: Tensor) -> Tensor:
        fit = dict(self.named_buffers())
        rows = rows.to(fit["mean"].dtype)
        if self._whitens:
            rows = (rows - fit["first_mean"]) @ fit["first_total"]
        norms = rows.norm(dim=1, keepdim=True)
        centred: Tensor = rows / torch.where(norms > 0, norms, 1.0) ** self._beta - fit["mean"]
        return centred


class FusedScore(nn.Module):
    """Scores the rows of each layer by `fused`, as `Fusion.scores` does in NumPy."""

    medians: Tensor
    weights: Tensor

    def __init__(self, fits: Sequence[Gaussians], fusion: Fusion) -> None:
        super().__init__()
        self._scorers = [MahalanobisScore("md", fit, None) for fit in fits]
        self.layers = nn.ModuleList(self._scorers)
        self.register_buffer("medians", torch.tensor(fusion.medians))
        self.register_buffer("weights", torch.tensor(fusion.weights))

    def forward(self, *layers: Tensor) -> Tensor:
        if len(layers) != len(self._scorers):
            raise InputError(f"This module takes the rows of {len(self._scorers)} layers, not {len(layers)}.")
        distances = []
        for scorer, rows in zip(self._scorers, layers, strict=True):
            to_class, to_mean = scorer.distances(rows)
            distances.append(torch.stack([to_class, to_class - to_mean], 1))
        return ((self.medians - torch.stack(distances, 1)) * self.weights).sum((1, 2))

    def nearest_class(self, rows: Tensor) -> Tensor:
        return self._scorers[0].nearest_class(rows)


class FewShotScore(nn.Module):
    """Adds the probe of `few_shot` to its base's scores, as `OutlierProbe.scores` does in NumPy."""

    direction: Tensor
    medians: Tensor
    weights: Tensor

    def __init__(self, base: MahalanobisScore | FusedScore, probe: OutlierProbe) -> None:
        super().__init__()
        self.base = base
        for name, values in vars(probe).items():
            self.register_buffer(name, torch.tensor(values))

    def forward(self, *layers: Tensor) -> Tensor:
        rows = layers[0].to(self.direction.dtype)
        norms = rows.norm(dim=1, keepdim=True)
        probed = (rows / torch.where(norms > 0, norms, 1.0) * self.direction).sum(1)
        of_base, of_probe = (
            (torch.stack([-self.base(*layers), probed], 1) - self.medians) * self.weights
        ).unbind(1)
        excess = SHARPNESS * (of_probe - ONSET)
        softplus = (excess + excess.abs()) / 2 + (1 + (-excess.abs()).exp()).log()  # ONNX has none in float64
        return -of_base - GAIN * softplus / SHARPNESS

    def nearest_class(self, rows: Tensor) -> Tensor:
        return self.base.nearest_class(rows)


class RivalScore(nn.Module):
    """Scores rows by a rival detector, through NumPy and so without gradients."""

    def __init__(self, score: Callable[[Array], Array]) -> None:
        super().__init__()
        self._score = score

    def forward(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self._score(rows.detach().float().cpu().numpy())).to(rows.device)
