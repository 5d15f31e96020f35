"""An automaton as Python dictionaries."""

from typing import NamedTuple

import numpy as np


class Machine(NamedTuple):
    transitions: dict  # {state: {token: state}}
    start: object
    accepting: set

    @classmethod
    def of_sequences(cls, sequences):
        """A state is the tuple of the tokens so far."""
        transitions = {}
        for sequence in map(tuple, sequences):
            for n, token in enumerate(sequence):
                transitions.setdefault(sequence[:n], {})[token] = sequence[: n + 1]
        return cls(transitions, (), set(map(tuple, sequences)))

    def after(self, tokens):
        """None once a token was not allowed."""
        state = self.start
        for token in tokens:
            state = self.transitions.get(state, {}).get(token)
        return state

    def accepts(self, tokens):
        return self.after(tokens) in self.accepting

    def is_spelt(self, tokens):
        return self.accepts(tokens) and not self.transitions.get(self.after(tokens))

    def allowed(self, tokens, eos_ids=()):
        edges = self.transitions.get(self.after(tokens), {}).keys() - set(eos_ids)
        return edges | set(eos_ids if self.accepts(tokens) else ())

    def masked(self, logits, tokens, eos_ids=()):
        allowed = np.isin(np.arange(len(logits)), list(self.allowed(tokens, eos_ids)))
        return np.where(allowed, logits, -np.inf)
