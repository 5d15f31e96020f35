"""Building an automaton, and walking it by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P

from jaxdecode import Automaton
from tests.automata.cases import EOS, VOCAB, allowed_ids, random_sequences, random_stack
from tests.oracles.automata import Machine
from tests.util import make_mesh

on_each_path = parameterized.named_parameters(("xla", "xla"), ("native", "native"))


def trie(sequences, vocab_size=VOCAB, **options):
    return Automaton.from_sequences(sequences, vocab_size=vocab_size, **options)


def machine(transitions, start=0, accepting=(1,), vocab_size=VOCAB):
    return Automaton.from_transitions(
        transitions, start=start, accepting=accepting, vocab_size=vocab_size
    )


@pytest.mark.quick
class WalkTest(parameterized.TestCase):
    @on_each_path
    def test_random_walks_match_the_oracle(self, implementation):
        how, index = {"implementation": implementation}, np.arange(60) % 6
        for seed in range(8):
            rng = np.random.default_rng(seed)
            machines, automaton = random_stack(rng, 6)
            eos_ids = np.where(rng.random((60, 2)) < 0.5, [EOS, 0], -1)
            states, paths = automaton.start(index), [[] for _ in index]
            for _ in range(5):
                masks = np.asarray(automaton.bitmask(states, eos_ids=eos_ids, **how))
                for mask, path, i, ends in zip(masks, paths, index, eos_ids, strict=True):
                    self.assertEqual(allowed_ids(mask), machines[i].allowed(path, ends[ends >= 0]))
                    choices = machines[i].allowed(path) if rng.random() < 0.9 else ()
                    path.append(int(rng.choice([*choices] or [rng.integers(VOCAB), VOCAB, -2])))
                states = automaton.advance(states, [path[-1] for path in paths], **how)
                accepted = [machines[i].accepts(path) for i, path in zip(index, paths, strict=True)]
                padded = [path + [-1] * (5 - len(path)) for path in paths]
                np.testing.assert_array_equal(automaton.lookup(padded, index=index) >= 0, accepted)

    @on_each_path
    def test_wide_states_of_both_kinds(self, implementation):
        rng, size = np.random.default_rng(0), 5001
        firsts = [rng.permutation(size)[:count] for count in (1, 627, 628, size)]
        sequences = [[i, int(token)] for i, tokens in enumerate(firsts) for token in tokens]
        automaton, how = trie(sequences, size), {"implementation": implementation}
        states = automaton.advance(automaton.start(), np.arange(4), **how)
        for mask, tokens in zip(automaton.bitmask(states, **how), firsts, strict=True):
            self.assertEqual(allowed_ids(mask), set(tokens.tolist()))
        np.testing.assert_array_equal(automaton.lookup(sequences), np.arange(len(sequences)))
        ends = automaton.advance(states[:, None], np.arange(size)[None], **how)
        self.assertEqual(len(np.unique(ends)), len(sequences) + 1)

    @on_each_path
    def test_none_padding_and_states_that_do_not_exist(self, implementation):
        automaton, how = trie([[1, 2]]), {"implementation": implementation}
        states = jnp.append(automaton.start(jnp.int32([-1, 0, 1, -7])), jnp.int32([99, 2**31 - 1]))
        for _ in range(2):
            masks = automaton.bitmask(states, eos_ids=EOS, **how)
            self.assertEqual(list(map(allowed_ids, masks)), [set(range(VOCAB)), {1}, *[set()] * 4])
            states = automaton.advance(states, -1, **how)
        self.assertEqual(automaton.advance(states, 5, **how).tolist(), [-1] + [-2] * 5)
        self.assertEqual(automaton.bitmask(np.zeros(0, int), **how).shape, (0, 2))

    def test_lookup_gives_the_first_place_of_a_whole_output(self):
        for seed in range(8):
            sequences = random_sequences(np.random.default_rng(seed))
            automaton = Automaton.stack([trie([[1]]), trie(sequences, capacity=400)])
            outputs = [ids[:n] for ids in sequences for n in (len(ids), len(ids) - 1)]
            expected = [sequences.index(ids) if ids in sequences else -1 for ids in outputs]
            table = np.full((180, 7), -1)
            for row, ids in zip(table, outputs, strict=False):
                row[: len(ids) + 2] = *ids, EOS, 0
            got = automaton.lookup(table, eos_ids=[EOS], index=1)
            self.assertEqual(got[: len(outputs)].tolist(), expected)

    def test_a_machine_after_a_trie_accepts_at_its_start(self):
        automaton = Automaton.stack([trie([[3], [4]]), machine({0: {5: 0}}, accepting=[0])])
        self.assertEqual(automaton.lookup([[-1], [5], [4]], index=1).tolist(), [0, 0, -1])

    @on_each_path
    def test_vmap_over_states_and_over_automata(self, implementation):
        def second(automaton, token):
            state = automaton.advance(automaton.start(), token, implementation=implementation)
            return automaton.bitmask(state, implementation=implementation)[0]

        both = jax.tree.map(lambda *x: jnp.stack(x), trie([[1, 2], [3]]), trie([[3, 4], [1]]))
        got = jax.jit(jax.vmap(jax.vmap(second, (None, 0)), (0, None)))(both, jnp.int32([1, 3]))
        self.assertEqual(got.tolist(), [[4, 0], [0, 16]])

    @on_each_path
    def test_rows_on_a_mesh(self, implementation):
        automaton = trie([[1, 2], [3, 4]])

        @jax.jit
        def second(automaton, tokens):
            states = automaton.advance(automaton.start(), tokens, implementation=implementation)
            return automaton.bitmask(states, implementation=implementation)[:, 0]

        for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
            mesh = make_mesh((2,), ("x",), (kind,))
            tokens = jax.device_put(np.int32([1, 3, 0, 1]), jax.NamedSharding(mesh, P("x")))
            self.assertEqual(second(automaton, tokens).tolist(), [4, 16, 0, 4])


class BuildTest(parameterized.TestCase):
    def test_every_form_of_sequences_gives_the_same_trie(self):
        ragged = [[3, 1], [3], [2, 2, 0]]
        padded = np.array([[3, 1, -1], [-1, -1, 3], [2, 2, 0]])
        for form in (padded, jnp.int8(padded), padded.tolist(), map(np.uint8, ragged)):
            jax.tree.map(np.testing.assert_array_equal, trie(form), trie(ragged))

    def test_shapes_follow_the_capacity_alone(self):
        a, b = trie([[1, 2]], capacity=50), trie(np.eye(5, dtype=int), capacity=50)
        transitions, start, accepting = Machine.of_sequences([[1]])
        sizes = {"vocab_size": VOCAB, "capacity": 50}
        c = Automaton.from_transitions(transitions, start=start, accepting=accepting, **sizes)
        d = Automaton.stack([trie([[1]])], capacity=50)
        for other in (b, c, d):
            self.assertEqual(*(jax.tree.flatten(jax.tree.map(jax.typeof, x)) for x in (a, other)))

    def test_memory_follows_the_edges(self):
        automaton = trie(np.random.default_rng(0).integers(2**20, size=(1000, 4)), 2**20)
        self.assertBetween(automaton.capacity, 3990, 4000)
        self.assertLess(sum(x.nbytes for x in jax.tree.leaves(automaton)), 12.1 * 4000)

    @parameterized.parameters(
        (lambda: trie([]), "sequences must be a catalogue of at least one"),
        (lambda: trie(np.zeros((0, 3), int)), "sequences must be a catalogue of at least one"),
        (lambda: trie([[1], []]), r"sequences\[1\] must be at least one id long"),
        (lambda: trie(np.int32([[-1], [1]])), r"sequences\[0\] must be at least one id long"),
        (lambda: trie([[1, VOCAB]]), "sequences must be ids from 0 to vocab_size - 1 = 39; got 40"),
        (lambda: trie([[1], [1, -1, 2]]), r"sequences\[1\] must be padded only at its ends"),
        (lambda: trie({(1,)}), "sequences must be a list .* got a set"),
        (
            lambda: jax.jit(trie)(np.int32([[1]])),
            "sequences must be concrete, so build it outside jit",
        ),
        (lambda: machine({0: {1: "e"}}, accepting="e"), "accepting must be a collection of states"),
        (lambda: machine({0: {1: [1]}}), r"the states in transitions\[0\] must be hashable"),
        (lambda: trie([[-2]]), "sequences must be ids from 0 to .*; got -2"),
        (lambda: trie([[2**70]]), "sequences must be integer token ids"),
        (lambda: trie([[1.5]]), "sequences must be integer token ids"),
        (lambda: trie(["yes"]), "sequences must be integer token ids"),
        (lambda: trie([1, 2]), "sequences must be a list of sequences"),
        (lambda: trie(np.ones((2, 2))), "sequences must be a list of sequences"),
        (
            lambda: trie([[1, 2]], capacity=1),
            "capacity must be at least the number of transitions, 2",
        ),
        (lambda: trie([[0]], 0), "vocab_size must be from 1"),
        (
            lambda: machine({0: {1: 2, 2: 1}}),
            "transitions must be free of any state.*state 2",
        ),
        (lambda: machine({0: {40: 1}}), r"the tokens of transitions\[0\] must be ids from 0"),
        (lambda: machine({0: {"a": 1}}), r"the tokens of transitions\[0\] must be integer"),
        (lambda: machine({0: [1]}), r"transitions\[0\] must be a mapping"),
        (
            lambda: machine({0: {1: 1}}, start=5),
            "start must be a state that is a key of transitions",
        ),
        (lambda: machine({0: {1: 0}}), "accepting must be a collection with a state"),
        (lambda: machine({0: {1: 1, 2: 9}, 1: {3: 2}, 9: {2: 9}}, accepting=[2]), ".*to state 9"),
        (lambda: machine({0: {1: 1}, 1: {1: "x"}, "x": {1: "y"}, "y": {1: "x"}}), ".*to state 'x'"),
        (lambda: machine({0: {1: 1}}, accepting=1), "accepting must be a collection of states"),
        (lambda: Automaton.stack([]), "automata must be a list of at least one"),
        (lambda: Automaton.stack([trie([[1]]), trie([[1]], 9)]), r"automata\[1\] must be built"),
        (lambda: trie([[1]]).start(1), "index must be from -1 to 0"),
        (lambda: trie([[1]]).bitmask(0, eos_ids=VOCAB), "eos_ids must be from -1 to 39"),
        (lambda: trie([[1]]).advance([0, 0], [1, 2, 3]), "tokens must be of a shape that"),
    )
    def test_bad_arguments(self, call, message):
        with self.assertRaisesRegex((TypeError, ValueError), rf"Automaton\.\w+: {message}"):
            call()


if __name__ == "__main__":
    absltest.main()
