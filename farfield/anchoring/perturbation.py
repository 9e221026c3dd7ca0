"""How a classifier's entropy and accuracy respond as its input is pushed in random directions."""

from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor


@torch.no_grad()
def sensitivity(
    classify: Callable[[Tensor], Tensor],
    images: Tensor,
    targets: Tensor,
    *,
    strengths: int = 20,
    directions: int = 10,
    seed: int = 0,
) -> pd.DataFrame:
    """Mean `entropy` (in nats) and `accuracy` for each `strength` in [0, 1] along each `direction`.

    A direction is standard normal in normalised pixels, and is the same for every image.
    """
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
