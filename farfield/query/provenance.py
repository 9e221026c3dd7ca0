"""Where a run's results came from."""

from typing import Any

from farfield._utils.names import TRAIN
from farfield.query.view import View
from farfield.storage.provenance import parse_time


def provenance(view: View) -> dict[str, Any]:
    models: dict[str, dict[str, Any]] = {model: {} for model in view.outline["models"]}
    for entry, artifact in view.each("resolve"):
        models[entry.model or ""] |= {
            "name": artifact.record["name"],
            "revision": artifact.record["revision"],
            **artifact.record["network"],
        }
    for step in ("embed", "import"):
        for entry, artifact in view.each(step):
            own = models[entry.model or ""]
            own["width"] = artifact.record["width"]
            own["devices"] = sorted({*own.get("devices", ()), *artifact.record.get("devices", ())})
            if entry.dataset == TRAIN:
                own["embedded_with"] = artifact.manifest.made["versions"]
            if step == "import":
                own.setdefault("files", {})[entry.dataset] = artifact.manifest.recipe.settings["file"]
    for entry, artifact in view.each("fit"):
        if entry.part == "0":
            models[entry.model or ""] |= {
                name: artifact.record[name] for name in ("within_rank", "total_rank", "shrinkage")
            }
    datasets = {name: dict(about) for name, about in view.outline["datasets"].items()}
    for entry, artifact in view.each("index"):
        datasets[entry.dataset or ""] |= {
            "rows": artifact.record["rows"],
            "classes": len(artifact.record["classes"]),
            "skipped": artifact.record["skipped"],
            "digest": artifact.manifest.recipe.settings.get("images"),
        }
    run = view.catalog.run
    return {
        "study": run.study,
        "run": run.id,
        "published": parse_time(run.published_at).isoformat(timespec="seconds"),
        **view.catalog.provenance,
        "settings": {
            name: view.outline[name] for name in ("betas", "metric", "shrinkage", "cut", "whiten_first")
        },
        "models": models,
        "datasets": datasets,
    }
