"""Random automata. All have one capacity, so that the tests share their compiled programs."""

import numpy as np

from jaxdecode import Automaton
from tests.oracles.automata import Machine

# A state is dense from 8 edges, and the EOS is in the last, partly used word.
VOCAB, EOS, CAPACITY = 40, 37, 400


def random_sequences(rng, tokens=VOCAB):
    """Of 1 to 4 tokens, with repeats, and some that start others."""
    width, count = rng.choice([3, 6, tokens]), rng.choice([1, 3, 12, 90])
    alphabet = rng.choice([t for t in range(tokens) if t != EOS], width)
    return [rng.choice(alphabet, rng.integers(1, 5)).tolist() for _ in range(count)]


def random_machine(rng):
    """With cycles, and edges that bear the EOS. One state has no edges."""
    names = ["a", "b", 7, (1, 2), "end"]
    transitions = {
        state: {
            token: names[rng.integers(len(names))]
            for token in rng.permutation(VOCAB)[: rng.choice([1, 3, 7, 8, 30])].tolist()
        }
        for state in names[:-1]
    }
    transitions["a"][int(rng.integers(EOS))] = "end"
    accepting = {"end", names[rng.integers(len(names))]}
    for edges in transitions.values():
        if accepting.isdisjoint(edges.values()):  # Or it might be a trap.
            edges[next(iter(edges))] = "a"
    return Machine(transitions, "a", accepting)


def random_stack(rng, count):
    """Tries and other machines in turn, and the stack of them."""
    machines, automata, sizes = [], [], {"vocab_size": VOCAB, "capacity": CAPACITY}
    for i in range(count):
        if i % 3 == 2:
            machines.append(random_machine(rng))
            transitions, start, accepting = machines[-1]
            made = Automaton.from_transitions(
                transitions, start=start, accepting=accepting, **sizes
            )
        else:
            sequences = random_sequences(rng)
            machines.append(Machine.of_sequences(sequences))
            made = Automaton.from_sequences(sequences, **sizes)
        automata.append(made)
    return machines, Automaton.stack(automata)


def allowed_ids(bitmask):
    bits = np.unpackbits(np.ascontiguousarray(bitmask).view(np.uint8), bitorder="little")
    return set(np.flatnonzero(bits).tolist())
