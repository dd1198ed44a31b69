"""Finds the loops of a graph, since only what is on a loop must wait for the step before."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple


class Group(NamedTuple):
    """One node, or all the nodes of a loop in rising order."""

    nodes: tuple[int, ...]
    is_loop: bool


def in_order(needs: Sequence[Collection[int]]) -> list[Group]:
    """`needs` has the nodes that each node reads. Each group comes after all that it reads, and otherwise in order."""
    reached = [sum(1 << other for other in set(each)) for each in needs]  # Each number is a set of nodes.
    before = None
    while reached != before:
        before = list(reached)
        for node, each in enumerate(needs):
            for other in each:
                reached[node] |= reached[other]
    # The nodes of a loop all reach the same nodes. Any other node reaches more than those that it reads.
    with_own = [each | 1 << node for node, each in enumerate(reached)]
    nodes = sorted(range(len(needs)), key=with_own.__getitem__)
    groups = [tuple(group) for _, group in groupby(nodes, with_own.__getitem__)]
    return [Group(group, bool(reached[group[0]] >> group[0] & 1)) for group in groups]
