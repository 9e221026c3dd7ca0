import numpy as np
import pandas as pd

from farfield.detectors.recommendation import recommend


def advice(fprs, noise=0.01):
    """`fprs` gives each (detector, beta)'s FPR on each set. Returns chosen, unproven and quoted."""
    rows = [
        ("m", detector, beta, f"set {number}", fpr, 1 - fpr)
        for (detector, beta), by_set in fprs.items()
        for number, fpr in enumerate(by_set)
    ]
    metrics = pd.DataFrame(rows, columns=["model", "detector", "beta", "dataset", "fpr95", "auroc"])
    replicates = np.random.default_rng(0).normal(metrics["fpr95"], noise, (200, len(metrics))).T
    choice = recommend(metrics, "fpr95", replicates.__getitem__)
    names = [
        None if rows is None else metrics["detector"].iloc[rows[0]] for rows in (choice.rows, choice.unproven)
    ]
    return *names, metrics["fpr95"].iloc[choice.held_out].tolist()


def test_an_extreme_beta_that_wins_on_one_set_alone_is_passed_over():
    fprs = {("md", 1): [0.2, 0.05, 0.05], ("rmd", -2): [0.0, 0.1, 0.1]}
    assert advice(fprs) == ("md", "rmd", [0.2, 0.05, 0.05])


def test_a_beta_wins_only_beyond_the_noise():
    for sets in (1, 3):
        fprs = {("md", 1): [0.2] * sets, ("rmd", 2): [0.19] * sets}
        assert advice(fprs, noise=0.02)[:2] == ("md", "rmd")
        assert advice(fprs, noise=0.001) == ("rmd", None, [0.19] * sets)


def test_the_quoted_figure_leaves_each_set_out_of_the_choice():
    fprs = {("md", 1): [0.1, 0.5], ("knn", np.nan): [0.3, 0.2]}
    assert advice(fprs) == ("knn", None, [0.3, 0.5])


def test_without_a_candidate_at_beta_1_the_lowest_wins():
    assert advice({("md", 2): [0.3, 0.3], ("rmd", 2): [0.29, 0.29]}, noise=1)[0] == "rmd"
