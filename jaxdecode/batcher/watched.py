"""Notices when a caller replaces a leaf of the weights in place, as in `params["w"] = new`."""

import operator
from typing import Any

import jax

from jaxdecode.core.launch import Tree


class Watched:
    """The tree that the caller last set, and the one that `Batcher.params` shows."""

    def __init__(self, given: Any, in_use: Any) -> None:
        self.shown = jax.tree.map(lambda x: x, in_use)  # The device's containers stay its own.
        self._trees: list[tuple[Any, list[Any], Tree]] = [
            (tree, *jax.tree.flatten(tree)) for tree in (given, self.shown)
        ]

    def edits(self) -> tuple[Any, Any] | None:
        """If either has changed: the one to go on watching, and the weights with every edit."""
        found, merged = None, self._trees[-1][1]
        for tree, seen, structure in self._trees:
            leaves, own = jax.tree.flatten(tree)
            if structure != own:
                return tree, tree  # The check of its structure says what is wrong.
            if any(map(operator.is_not, leaves, seen)):
                triples = zip(leaves, seen, merged, strict=True)
                merged = [other if leaf is old else leaf for leaf, old, other in triples]
                found = tree, structure.unflatten(merged)
        return found
