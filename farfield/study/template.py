"""The commented study file that `farfield init` and `farfield demo` write."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path


def scalar(text: str) -> str:
    """Write text as a YAML scalar, in quotes unless it plainly needs none."""
    return (
        text
        if re.fullmatch(r"[A-Za-z][\w./-]*", text) and text != "null"
        else json.dumps(text, ensure_ascii=False)
    )


def study_text(file: Path, train: str, val: str | None, ood: Mapping[str, str], models: Sequence[str]) -> str:
    """Compose a new study for `file`. Paths are as the shell sees them, and `models` are already YAML."""

    def located(path: str) -> str:
        if path.startswith(("s3://", "torchvision:")):
            return scalar(path)
        relative = os.path.relpath(path, file.parent)
        return scalar(
            Path(path).absolute().as_posix() if relative.startswith("../../..") else Path(relative).as_posix()
        )

    lines = [
        "# `farfield plan` says what this study would compute, and `farfield run` computes it.",
        "# Relative paths start at this file. After an edit, only the new work runs.",
        f"name: {scalar(file.stem)}",
        "store: ./store",
        "keep_runs: 3  # older runs keep their tables, and lose their arrays",
        "",
        "models:  # from timm or Hugging Face. `fuse` adds the detector that does best without OOD data",
        *(f"  - {model}" for model in models),
        "  # - resnet50.a1_in1k",
        "  # - {name: vit, hf: google/vit-base-patch16-224, fuse: true}",
        "",
        f"train: {located(train)}  # in-distribution images to fit on",
        f"val: {located(val)}  # others of the same classes"
        if val
        else "val: {hold_out: 0.25}  # split off train",
        "",
        "ood:  # images that should be rejected. Without any, the detection rate is not measured",
        *(f"  {scalar(name)}: {located(path)}" for name, path in ood.items()),
        "  # birds: {path: lists/birds.txt, root: images, group: near}",
        "",
        "betas: {start: -2, stop: 3, step: 0.25}  # the exponents of z / |z|^beta",
        "# detectors: [knn, vim]  # rivals to compare with",
        "# reviews: reviews.csv  # the marks that you saved from a page of audit, monitor or explain",
        "# on_error: skip  # leave out images that cannot be decoded",
    ]
    return "\n".join(lines) + "\n"
