"""What a thinned run keeps of each step's output."""

from farfield.steps.datasets import Index
from farfield.steps.metrics import Bootstrap, Replicates
from farfield.storage.store import Artifact
from farfield.storage.thinning import tables_of


def kept_files(artifact: Artifact) -> dict[str, bytes]:
    """An output's tables, less those with a row for each image. Replicates leave their quantiles."""
    step = artifact.manifest.recipe.step
    if step == Bootstrap.name:
        return {"quantiles.parquet": Replicates.load(artifact).quantile_table().to_parquet(index=False)}
    return tables_of(artifact, without=["samples"] if step == Index.name else [])
