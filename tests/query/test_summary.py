"""What the summary of a run says first."""

import numpy as np

from farfield.query.recommendation import Recommendation
from farfield.query.summary import cautions


def test_the_figure_beside_a_detectors_name_is_its_own(compared):
    advised, metrics = compared.results().recommendation(), compared.results().metrics().fillna({"beta": -1})
    beta = -1 if advised.beta is None else advised.beta
    own = metrics.query(f"model == '{advised.model}' and detector == '{advised.detector}' and beta == {beta}")
    assert str(advised).startswith(f"{advised.choice}: fpr95 {own['fpr95'].mean():.3f}")
    text = str(Recommendation("m", "knn", None, "fpr95", 0.389, (0.3, 0.5), "", own_fpr=0.139))
    assert text.startswith("knn on m: fpr95 0.139. The rule that chose it") and "0.389 (95% interval" in text


def test_a_leak_comes_first_and_few_rows_last(arrays):
    model = arrays.fields["models"][0]
    np.save(arrays.folder / "few.npy", np.load(arrays.folder / "m0-train.npz")["embedding"][:20])
    np.save(arrays.folder / "odd.npy", np.load(arrays.folder / "m0-val.npz")["embedding"][:9])
    sets = {"train": {"path": "few.npy", "labelled": False}, "val": "m0-val.npz", "ood": {"odd": "odd.npy"}}
    record = arrays.edit(models=[model | {"embeddings": sets}]).run()
    first, *rest = cautions(arrays.results())
    assert first == record["notes"][0] and first.startswith("Serious: m0: odd and val share 9 identical rows")
    assert rest[-1].startswith("Minor: Few train rows")
