"""Grouping unusual images, with the groups first that quiet times do not account for."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import ClusterNode, linkage, to_tree
from scipy.spatial.distance import squareform

from farfield._utils.arrays import Array
from farfield.evaluation.permutation import excess_evidence

_MIN_ROWS = 3
_MIN_EVIDENCE = 8.0  # above the most that chance usually gives among a tree's nodes


@dataclass(frozen=True)
class RowGroup:
    """Some recent `rows`, by their numbers. Quiet times would give about `expected` such scenes."""

    rows: Array
    scenes: int
    expected: float
    is_new: bool


def group_rows(
    recent: Array, quiet: Array, ratio: float, burst_radius: float, class_distances: Array
) -> list[RowGroup]:
    """Group the `recent` rows (N, d) by average linkage, together with the `quiet` ones (M, d).

    The rows have length 1. `ratio` is the number of recent images over that of quiet ones, before the
    unusual ones were selected. Rows within the cosine distance `burst_radius` count as one scene.
    `class_distances` are those between images of one class: a group is tighter than half of them, and a new
    one than the widest 5%. Rows that fit no group are left out.
    """
    rows = np.concatenate([recent, quiet])
    if len(rows) < 2:
        return []
    distances = squareform(np.maximum(1 - rows @ rows.T, 0), checks=False)
    root, nodes = to_tree(linkage(distances, "average"), rd=True)
    scenes = np.zeros((len(nodes), 2))  # recent and quiet. A node's children come before it
    for node in nodes:
        if node.is_leaf():
            scenes[node.id, int(node.id >= len(recent))] = 1
        else:
            both = scenes[node.left.id] + scenes[node.right.id]
            scenes[node.id] = both if node.dist > burst_radius else both > 0
    sizes = scenes.sum(1)
    evidence = excess_evidence(scenes[:, 0], sizes * ratio / (1 + ratio), sizes) if len(quiet) else 0 * sizes

    # The best node below each is found from the leaves up. It wins unless its parent has more evidence.
    best = evidence.copy()
    for node in nodes[len(rows) :]:
        best[node.id] = max(evidence[node.id], best[node.left.id], best[node.right.id])
    tight, loose = np.quantile(class_distances, [0.5, 0.95])
    chosen: list[ClusterNode] = []
    waiting = [root]
    while waiting:
        node = waiting.pop()
        is_diluted = best[node.id] > max(evidence[node.id], _MIN_EVIDENCE)
        if node.dist > (loose if evidence[node.id] >= _MIN_EVIDENCE else tight) or is_diluted:
            waiting += [node.left, node.right]
        else:
            chosen.append(node)
    groups = []
    for node in sorted(chosen, key=lambda node: (-evidence[node.id], -scenes[node.id, 0])):
        members = np.array([row for row in node.pre_order() if row < len(recent)], int)
        if len(members) >= _MIN_ROWS:
            count, before = scenes[node.id]
            groups.append(
                RowGroup(members, int(count), before * ratio, bool(evidence[node.id] >= _MIN_EVIDENCE))
            )
    return groups
