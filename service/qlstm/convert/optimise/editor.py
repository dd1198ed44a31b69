"""A draft with the quick answers that rewriting it needs: who reads a layer, and which of its values."""

from dataclasses import replace
from typing import Any

import numpy as np

from qlstm.model import Array, Signal
from qlstm.model.draft import Draft
from qlstm.model.wiring import element_of, labels_of, source_of


class Editor:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.changes = 0
        self._sources: dict[int | str, tuple[Array, set[int]]] = {}

    def labels(self, source: int) -> Array:
        return labels_of(source, self.draft.layers[source].output.size)

    def readers(self, source: int) -> dict[int | str, Array]:
        """The layers and, by name, the outputs that read a source, with all that they read."""
        found: dict[int | str, Array] = {}
        everyone: list[tuple[int | str, Array]] = [*self.draft.reads.items(), *self.draft.outputs.items()]
        for reader, labels in everyone:
            known = self._sources.get(reader)
            if known is None or known[0] is not labels:
                sources = np.flatnonzero(np.bincount(source_of(labels).ravel()))
                known = self._sources[reader] = labels, set(sources.tolist())
            if source in known[1]:
                found[reader] = labels
        return found

    def used(self, source: int) -> Array:
        """The elements of a source that something reads, in order."""
        used = np.zeros(self.draft.layers[source].output.size, bool)
        for labels in self.readers(source).values():
            used[element_of(labels[source_of(labels) == source])] = True
        return np.flatnonzero(used)

    def redirect(self, source: int, new: Array, elements: Array | None = None) -> None:
        """Makes a source's readers read `new` in place of its `elements`, by default all."""
        table = self.labels(source)
        table[slice(None) if elements is None else elements] = new
        for reader, labels in self.readers(source).items():
            changed, chosen = labels.copy(), source_of(labels) == source
            changed[chosen] = table[element_of(labels[chosen])]
            if isinstance(reader, str):
                self.draft.outputs[reader] = changed
            else:
                self.draft.reads[reader] = changed
        self.changes += 1

    def remove(self, source: int, new: Array, elements: Array | None = None) -> None:
        """As `redirect`, and drops the layer."""
        self.redirect(source, new, elements)
        del self.draft.layers[source], self.draft.reads[source]

    def change(self, source: int, reads: Array | None = None, gives: Array | None = None, **fields: Any) -> None:
        """Changes a float layer in place. `gives` lists the elements of its old output that the new one is."""
        if gives is not None:
            self.redirect(source, labels_of(source, len(gives)), gives)
            fields["output"] = Signal(len(gives))
        if reads is not None:
            self.draft.reads[source], fields["input"] = reads.ravel(), Signal(reads.size)
        self.draft.layers[source] = replace(self.draft.layers[source], **fields)
        self.changes += 1
