"""An automaton means the same in `generate`, `beam_search` and `Batcher`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P

import jaxdecode
from jaxdecode import Automaton, Finish
from tests.automata.cases import EOS, VOCAB, random_sequences, random_stack
from tests.batcher import cached_model
from tests.loops import table_model
from tests.oracles import decoding
from tests.oracles.constraints import constrained, unpadded
from tests.oracles.sampling import chi_square_z
from tests.util import FULL, each_implementation, make_mesh

ROWS, STEPS, BEAMS = 12, 4, 5
KEYS = jax.random.split(jax.random.key(0), ROWS)
INDEX = np.array([-1, *range(ROWS - 1)])
SEEDS = range(40 if FULL else 8)


def random_case(seed):
    rng = np.random.default_rng(seed)
    machines, automaton = random_stack(rng, ROWS - 1)
    return table_model.random_tables(seed, ROWS, VOCAB, STEPS), [None, *machines], automaton


def generate(tables, automaton, **options):
    arguments = KEYS, table_model.step_fn, *table_model.prefill(tables)
    options = {"automaton": automaton, "automaton_index": INDEX} | options
    return jax.device_get(jaxdecode.generate(*arguments, max_new_tokens=STEPS, **options))


def beam_search(tables, automaton, **options):
    options = {"automaton": automaton, "automaton_index": INDEX, "num_beams": BEAMS} | options
    arguments = table_model.step_fn, *table_model.prefill(tables)
    return jax.device_get(jaxdecode.beam_search(*arguments, max_new_tokens=STEPS, **options))


def outputs(result):
    rows = zip(result.tokens.tolist(), result.finish.tolist(), strict=True)
    return [(unpadded(tokens), Finish(finish).name) for tokens, finish in rows]


def limited(machine, logits, tokens, eos_ids, min_new_tokens=0, **rules):
    """The row under the other constraints, which the machine has the last word on."""
    if machine and machine.allowed(tokens, eos_ids) <= set(eos_ids):
        min_new_tokens = 0
    logits = constrained(logits, tokens, eos_ids=eos_ids, min_new_tokens=min_new_tokens, **rules)
    return machine.masked(logits, tokens, eos_ids) if machine else logits


def unbans(state, logits, tokens, lengths):
    return jnp.maximum(logits, -1e4), state


class GenerateTest(parameterized.TestCase):
    @parameterized.parameters(({},), ({"min_new_tokens": 2, "presence": 1.0},), ({}, unbans))
    def test_greedy_matches_the_oracle(self, rules, processor=None):
        reasons = set()
        for seed in SEEDS:
            tables, machines, automaton = random_case(seed)
            eos_ids = np.where((np.arange(ROWS) + seed) % 2, EOS, -1)[:, None]
            options = {"eos_ids": eos_ids, "temperature": 0, "processor": processor, **rules}
            for row, got in enumerate(outputs(generate(tables, automaton, **options))):
                model, machine = table_model.as_function(tables, row), machines[row]
                tokens, ends, reason = [], unpadded(eos_ids[row]), None
                while not reason:
                    logits = limited(machine, model(tokens), tokens, ends, **rules)
                    if logits.max() == -np.inf:
                        reason = "ERROR"
                        break
                    tokens.append(int(logits.argmax()))
                    reason = decoding.finish(tokens, eos_ids=ends, limit=STEPS)
                    reason = "STOP" if machine and not ends and machine.is_spelt(tokens) else reason
                self.assertEqual(got, (tokens, reason))
                reasons.add(reason)
        self.assertContainsSubset({"EOS", "STOP", "LENGTH"}, reasons)

    @each_implementation
    @pytest.mark.ci("interpret", "xla")
    def test_each_implementation_draws_what_a_replay_expects(self, implementation):
        tables, machines, automaton = random_case(0)
        options = {"eos_ids": EOS, "top_p": 0.9, "max_kept": 2}
        got = generate(tables, automaton, **options, implementation=implementation)
        states, (state, logits) = automaton.start(INDEX), table_model.prefill(tables)
        for tokens, kept, logprobs in zip(
            *(x.swapaxes(0, 1) for x in (got.tokens, got.kept, got.logprobs)), strict=True
        ):
            masked = jaxdecode.apply_token_mask(logits, automaton.bitmask(states, eos_ids=EOS))
            np.testing.assert_allclose(
                jaxdecode.logprobs(masked, tokens, kept=kept), logprobs, atol=1e-5
            )
            states = automaton.advance(states, tokens)
            logits, state = table_model.step_fn(state, jnp.asarray(tokens))
        self.assertGreater(got.kept_count.max(), 2)
        for machine, (tokens, reason) in zip(machines[1:], outputs(got)[1:], strict=True):
            self.assertTrue(reason != "EOS" or machine.accepts(tokens[:-1]))

    @pytest.mark.ci
    def test_a_replay_that_lacks_another_ban_is_nan_and_never_wrong(self):
        automaton = Automaton.from_transitions(
            {0: {1: 0, 2: 0, 3: 0}}, start=0, accepting=[0], vocab_size=8
        )
        logits = jnp.float32([[1, 0, 0.1, 0.2, 5, 4, 3, 2]])
        options = {"eos_ids": 0, "min_new_tokens": 1, "max_kept": 2, "automaton": automaton}
        got = jaxdecode.generate(
            KEYS[0], lambda x, _: (x, x), logits, logits, max_new_tokens=1, **options
        )
        for mask, expected in ((0b1111, np.nan), (0b1110, got.logprobs[0, 0])):
            masked = jaxdecode.apply_token_mask(logits, [mask])
            replayed = jaxdecode.logprobs(masked, got.tokens[:, 0], kept=got.kept[:, 0])
            np.testing.assert_allclose(replayed, expected, atol=1e-6)

    def test_chi_square(self):
        rng, rows = np.random.default_rng(0), 20000
        sequences = sorted({tuple(rng.integers(12, size=2).tolist()) for _ in range(40)})
        logits, automaton = (
            rng.normal(size=VOCAB),
            Automaton.from_sequences(sequences, vocab_size=VOCAB),
        )
        table = jnp.broadcast_to(jnp.float32(logits), (rows, VOCAB))
        got = jaxdecode.generate(
            KEYS[0], lambda x, _: (x, x), table, table, max_new_tokens=3, automaton=automaton
        )
        weights = np.exp(logits)
        firsts = weights[list({a for a, _ in sequences})].sum()
        seconds = {a: sum(weights[y] for x, y in sequences if x == a) for a, _ in sequences}
        probs = np.array([weights[a] / firsts * weights[b] / seconds[a] for a, b in sequences])
        self.assertLess(chi_square_z(automaton.lookup(got.tokens), probs), 4)

    @parameterized.parameters(None, lambda state, logits, *_: (logits, state))
    @pytest.mark.ci
    def test_forced_tokens_and_thinking_give_way(self, processor):
        tables = random_case(0)[0]
        automaton = Automaton.from_sequences([[1, 2, 9], [3]], vocab_size=VOCAB)
        options = {
            "forced_tokens": [[1], [5]] * (ROWS // 2),
            "thinking_limit": 1,
            "thinking_end": 9,
            "automaton_index": 0,
            "processor": processor,
        }
        got = outputs(generate(tables, automaton, **options))
        self.assertEqual(got[:2], [([1, 2, 9], "STOP"), ([], "ERROR")])
        beams = beam_search(tables, automaton, **options)
        self.assertEqual(beams.tokens[0, :2].tolist(), [[1, 2, 9, -1], [-1] * STEPS])
        self.assertEqual(beams.ok[:2].tolist(), [True, False])

    def test_a_traced_index_out_of_range_ends_its_row_alone(self):
        tables, _, automaton = random_case(0)
        bad = jnp.asarray(INDEX).at[:2].set(jnp.int32([ROWS, -2]))
        got, good = (outputs(generate(tables, automaton, automaton_index=i)) for i in (bad, INDEX))
        self.assertEqual(got, [([], "ERROR")] * 2 + good[2:])
        got, good = (beam_search(tables, automaton, automaton_index=i) for i in (bad, INDEX))
        self.assertTrue(np.isnan(got.scores[:2]).all() and not got.ok[:2].any())
        np.testing.assert_array_equal(got.tokens[2:], good.tokens[2:])

    @parameterized.parameters(generate, beam_search)
    def test_a_new_catalogue_compiles_nothing(self, loop):
        cases = [random_case(seed) for seed in (0, 1)]
        loop(*cases[0][::2])
        with cached_model.compilations() as compiled:
            loop(*cases[1][::2])
        self.assertEmpty(compiled)

    @parameterized.parameters(generate, beam_search)
    def test_bad_arguments(self, loop):
        tables, _, automaton = random_case(0)
        other = Automaton.from_sequences([[1]], vocab_size=VOCAB + 1)
        for value, index, message in (
            (other, 0, "automaton must be built with vocab_size=40; got one for 41"),
            ([[1]], 0, "automaton must be a jaxdecode.Automaton"),
            (automaton, ROWS, "automaton_index must be from -1 to 10"),
            (None, INDEX, "automaton must be given"),
        ):
            with self.assertRaisesRegex((TypeError, ValueError), message):
                loop(tables, value, automaton_index=index)

    @parameterized.named_parameters(("rows", "d", None), ("vocabulary", "d", "v"))
    @pytest.mark.ci("rows")
    @pytest.mark.quick("vocabulary")
    def test_on_a_mesh(self, *spec):
        tables, _, automaton = random_case(0)
        table = jnp.asarray(tables["by_token"][0])

        @jax.jit(static_argnums=1)
        def both(automaton, spec):
            def step_fn(state, tokens):
                return table.at[tokens].get(out_sharding=spec), state

            arguments = step_fn, None, step_fn(None, jnp.arange(ROWS))[0]
            options = {"automaton": automaton, "automaton_index": INDEX, "max_new_tokens": STEPS}
            sampled = jaxdecode.generate(KEYS, *arguments, **options, temperature=0)
            return sampled.tokens, jaxdecode.beam_search(*arguments, **options, num_beams=3).tokens

        expected = both(automaton, None)
        with jax.set_mesh(make_mesh((2, 2), ("d", "v"))):
            jax.tree.map(np.testing.assert_array_equal, both(automaton, P(*spec)), expected)


class BeamSearchTest(parameterized.TestCase):
    def check(self, seed, eos_ids, rules=None, **options):
        (tables, machines, automaton), rules = random_case(seed), rules or {}
        got = beam_search(tables, automaton, eos_ids=eos_ids, **rules, **options)
        for row, machine in enumerate(machines):
            ends = unpadded(np.broadcast_to(eos_ids, (ROWS, np.shape(eos_ids)[-1]))[row])

            def processor(tokens, logprobs, machine=machine, ends=ends):
                x = limited(machine, logprobs, tokens, ends, **rules)
                return (
                    decoding.log_softmax(x) if "renormalize" in options and x.max() > -np.inf else x
                )

            expected = decoding.beam_search(
                table_model.as_function(tables, row),
                num_beams=BEAMS,
                max_new_tokens=STEPS,
                eos_ids=ends,
                processor=processor,
                **({"accepts": machine.accepts} if machine else {}),
                **({"is_spelt": machine.is_spelt} if machine and not ends else {}),
            )
            expected += [(-np.inf, [])] * (BEAMS - len(expected))
            self.assertEqual(list(map(unpadded, got.tokens[row])), [ids for _, ids in expected])
            np.testing.assert_allclose(got.scores[row], [s for s, _ in expected], atol=1e-5)

    @parameterized.named_parameters(
        ("no_eos", ()), ("one_eos", [EOS]), ("eos_by_row", [[EOS], [-1]] * (ROWS // 2))
    )
    @pytest.mark.quick("no_eos")
    def test_matches_the_oracle(self, eos_ids):
        for seed in SEEDS:
            self.check(seed, eos_ids)

    @parameterized.parameters(({},), ({"renormalize": True},))
    def test_beside_other_constraints(self, options):
        for seed in SEEDS[:4]:
            rules = {} if options else {"min_new_tokens": 2, "presence": 0.7}
            self.check(seed, [[EOS], [-1]] * (ROWS // 2), rules, **options)

    @pytest.mark.ci
    def test_one_case_xla(self):
        self.check(1, (), implementation="xla")

    def test_a_step_stores_no_copy_of_the_logits_native(self):
        vocab, beams = 32768, 64
        automaton = Automaton.from_sequences(np.arange(12).reshape(4, 3), vocab_size=vocab)

        def search(logits, automaton):
            arguments = (lambda state, _: (logits, state)), None, logits[::beams]
            return jaxdecode.beam_search(
                *arguments, num_beams=beams, max_new_tokens=3, automaton=automaton
            )

        logits = jax.ShapeDtypeStruct((2 * beams, vocab), jnp.float32)
        sizes = jax.jit(search).lower(logits, automaton).compile().memory_analysis()
        self.assertLess(sizes.temp_size_in_bytes, logits.size)


@functools.cache
def small_stack(seed):
    rng, sizes = np.random.default_rng(seed), {"vocab_size": cached_model.VOCAB, "capacity": 400}
    # The model's favourite cycle, so that its drafts are often right.
    cycle = {n: {t: t % 3 for t in ((n + 1) % 3, 3, 4, 5, 6, 7, 8, 9)} for n in range(3)}
    return Automaton.stack(
        [
            *(Automaton.from_sequences(random_sequences(rng, 9), **sizes) for _ in range(2)),
            Automaton.from_transitions(cycle, start=0, accepting=[1], **sizes),
        ]
    )


class BatcherTest(parameterized.TestCase):
    @parameterized.named_parameters(("plain", 0), ("drafts", 3))
    @pytest.mark.ci("drafts")
    def test_a_request_gets_the_tokens_of_generate(self, max_draft):
        batcher = cached_model.make_batcher(automaton=small_stack(0), max_draft=max_draft)
        batcher.warmup()
        accepted = 0
        for seed in range(4):
            rng, automaton = np.random.default_rng(seed), small_stack(seed)
            prompts = [rng.integers(9, size=rng.integers(1, 9)).tolist() for _ in range(ROWS)]
            rows = {
                "automaton_index": rng.choice([-1, 0, 1, 2, 2], ROWS),
                "eos_ids": rng.choice([-1, 9], (ROWS, 1)),
                "min_new_tokens": rng.choice([0, 15], ROWS),
                "temperature": rng.choice([0, 0.7], ROWS),
            }
            expected = cached_model.generate(
                KEYS, prompts, max_new_tokens=20, automaton=automaton, **rows
            )
            got, keys = {}, list(KEYS)
            with cached_model.compilations() as compiled:
                batcher.automaton = automaton
                for row, prompt in enumerate(prompts):
                    own = {name: values[row].tolist() for name, values in rows.items()}
                    got[batcher.submit(jaxdecode.Request(prompt, 20, seed=keys[row], **own))] = []
                while batcher.pending:
                    report = batcher.step()
                    accepted += sum(draft.accepted for draft in report.drafts)
                    for event in report.events:
                        got[event.request_id].append(event)
            self.assertEmpty(compiled)
            ends = [(unpadded(e.token for e in es), es[-1].finish.name) for es in got.values()]
            self.assertEqual(ends, outputs(expected))
        self.assertEqual(accepted > 10, max_draft > 0)

    @pytest.mark.ci
    def test_a_bitmask_narrows_it_and_the_two_may_leave_only_the_eos(self):
        automaton = Automaton.from_sequences([[1], [1, 2], [3]], vocab_size=cached_model.VOCAB)
        automaton = Automaton.stack([automaton] * 3, capacity=small_stack(0).capacity)
        batcher = cached_model.make_batcher(automaton=automaton)
        request = jaxdecode.Request([0], 9, automaton_index=0, eos_ids=9, min_new_tokens=5)
        masks = {batcher.submit(request): cached_model.words([0, 1, 9])}
        self.assertEqual([batcher.step(bitmasks=masks).events[0].token for _ in "ab"], [1, 9])

    def test_it_changes_only_while_no_request_uses_it(self):
        batcher = cached_model.make_batcher()
        with self.assertRaisesRegex(ValueError, "automaton_index must be -1, or less than .* 0"):
            batcher.submit(jaxdecode.Request([1], 2, automaton_index=0))
        with self.assertRaisesRegex(ValueError, "automaton must be built with vocab_size=10"):
            batcher.automaton = Automaton.from_sequences([[1]], vocab_size=11)
        batcher.submit(jaxdecode.Request([1], 2))
        batcher.automaton = small_stack(0)
        user = batcher.submit(jaxdecode.Request([1], 2, automaton_index=2))
        with self.assertRaisesRegex(ValueError, f"only while no pending .* request {user} is"):
            batcher.automaton = None
        self.assertIs(batcher.automaton, small_stack(0))
        batcher.cancel(user)
        batcher.automaton = None


if __name__ == "__main__":
    absltest.main()
