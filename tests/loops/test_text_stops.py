"""Stops on text, in `generate`, `stream` and `Batcher`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxdecode
from jaxdecode import Finish, Request, Vocabulary
from tests.automata.test_text import byte_level
from tests.batcher.cached_model import compilations
from tests.oracles.text import first_stop
from tests.record import llama2_text
from tests.util import make_mesh

ROWS, STEPS, VOCAB, START, END = 8, 24, 272, 270, 271  # The last ids spell nothing.
LONG = [b"", b"ab" * 20 + b"c" + b"d" * 100, b"a", b"b", b"c", b"\xff", "é".encode()]


def tokenizer_case(kind):
    """A vocabulary, and the few ids that outputs are made of."""
    if kind == "long":
        return Vocabulary(LONG), [*range(len(LONG)), VOCAB - 3]
    vocabulary = Vocabulary.from_tokenizer(
        {"bytes": byte_level, "pieces": llama2_text.tokenizer}[kind]()
    )
    used = (b" ", b"E", b"\xc3", b"\xa9", b"x", b"<")
    return vocabulary, [i for i, p in enumerate(vocabulary.pieces) if len(p) > 1 or p in used]


def random_case(rng, pieces, ids, thinks):
    """Each row's output, and stops that are mostly cut from its text at any character."""
    outputs = rng.choice([*ids, *[START, END] * thinks], (ROWS, STEPS)).tolist()
    stops = []
    for row in outputs:
        text = b"".join(pieces[t] for t in row if t < len(pieces)).decode(errors="ignore")
        starts, sizes = rng.integers(len(text), size=4), rng.choice([1, 2, 5, 9, 60, 128], 4)
        cuts = [text[i : i + n].encode()[:128] for i, n in zip(starts, sizes, strict=True)]
        own = [cut.decode(errors="ignore") for cut in cuts] + [[], row[5:7], "never"]
        stops.append([own[i] for i in rng.permutation(len(own))[: rng.integers(1, 7)]])
    stops[0] = [*"1234", [1, 2], outputs[0][-2:], "5"]  # So that every case has the same shapes.
    return outputs, stops


def is_not_thinking(tokens):
    return [t for t in tokens if t in (START, END)][-1:] != [START]


@jax.jit
def recite(state, tokens):
    script, step = state
    return 99 * jax.nn.one_hot(script[:, step + 1], VOCAB), (script, step + 1)


def recital(outputs):
    script = jnp.asarray(outputs)
    return jax.random.key(0), recite, (script, 0), 99 * jax.nn.one_hot(script[:, 0], VOCAB)


@functools.cache
def reciting_batcher(kind):
    return jaxdecode.Batcher(
        lambda _, cache, b: (jax.nn.one_hot(b.data[b.slots, b.positions], VOCAB), cache),
        lambda _, hidden: 99 * hidden,
        None,
        None,
        max_slots=3,
        max_len=STEPS + 1,
        token_budget=12,
        vocab_size=VOCAB,
        vocabulary=tokenizer_case(kind)[0],
        data=np.zeros(STEPS, np.int32),
        max_draft=3,
        decode_shape=False,
    )


class TextStopTest(parameterized.TestCase):
    def assert_stops(self, result, outputs, stops, pieces, **held):
        expected = [
            first_stop(row, pieces, own, **held) for row, own in zip(outputs, stops, strict=True)
        ]
        got = zip(result.lengths.tolist(), result.stop_index.tolist(), strict=True)
        self.assertEqual(list(got), [found or (STEPS, -1) for found in expected])
        finish = [Finish.STOP if found else Finish.LENGTH for found in expected]
        self.assertEqual(result.finish.tolist(), finish)

    @parameterized.named_parameters((kind, kind) for kind in ("long", "bytes", "pieces"))
    def test_generate_stops_where_a_search_of_the_bytes_does(self, kind):
        (vocabulary, ids), rng = tokenizer_case(kind), np.random.default_rng(0)
        options = {"vocabulary": vocabulary, "max_new_tokens": STEPS, "report": None}
        options |= {"thinking_start": START, "thinking_end": END}
        for case in range(30):
            outputs, stops = random_case(rng, vocabulary.pieces, ids, thinks=case % 2)
            with compilations() as compiled:
                result = jaxdecode.generate(*recital(outputs), stop=stops, **options)
            self.assertTrue(case == 0 or not compiled)
            self.assert_stops(result, outputs, stops, vocabulary.pieces, counts=is_not_thinking)

    @parameterized.named_parameters((kind, kind) for kind in ("long", "bytes", "pieces"))
    @pytest.mark.ci("bytes", "pieces")
    def test_a_batcher_stops_inside_a_draft(self, kind):
        (vocabulary, ids), rng = tokenizer_case(kind), np.random.default_rng(1)
        batcher, accepted = reciting_batcher(kind), 0
        for case in range(10):
            outputs, stops = random_case(rng, vocabulary.pieces, ids, thinks=case % 2)
            marks = {"thinking_start": START, "thinking_end": END} if case % 2 else {}
            requests = [
                Request([0], STEPS, stop=stop, data=np.int32(row), **marks)
                for row, stop in zip(outputs, stops, strict=True)
            ]
            result = batcher.run(requests)
            self.assert_stops(result, outputs, stops, vocabulary.pieces, counts=is_not_thinking)

            rows = {batcher.submit(request): row for row, request in enumerate(requests)}
            lengths, indices = [0] * ROWS, [-1] * ROWS
            while batcher.pending:
                drafts = {i: np.int32(outputs[row][lengths[row] :][:3]) for i, row in rows.items()}
                for draft in drafts.values():
                    draft[rng.random(len(draft)) < 0.2] = ids[0]
                report = batcher.step(drafts=drafts)
                accepted += sum(work.accepted for work in report.drafts)
                for event in report.events:
                    lengths[rows[event.request_id]] += 1
                    indices[rows[event.request_id]] = report.stops.get(event.request_id, -1)
            self.assertEqual(
                (lengths, indices), (result.lengths.tolist(), result.stop_index.tolist())
            )
        self.assertGreater(accepted, 50)

    def test_a_stream_an_eos_and_a_config(self):
        vocabulary, outputs = Vocabulary(LONG), [[2, 3, 4, 2], [2, 3, 0, 0]]
        config = {"stop_strings": "bc", "max_new_tokens": 4, "eos_token_id": 0}
        options = jaxdecode.from_generation_config(config, [[1], [1]], vocabulary=vocabulary)
        pieces = jaxdecode.stream(*recital(outputs), **options)
        self.assertEqual([p.stop_index.tolist() for p in pieces], [[-1, -1]] * 2 + [[0, -1]])
        result = jaxdecode.generate(*recital(outputs), **options | {"eos_ids": [4]})
        self.assertEqual((result.finish[0], result.stop_index[0]), (Finish.EOS, -1))
        for wrong, given, message in (
            ({}, None, "pass a vocabulary"),
            ({"num_beams": 2}, vocabulary, "with beams"),
            ({"stop_strings": [3]}, vocabulary, "a string"),
        ):
            with self.assertRaisesRegex(ValueError, f"stop_strings.*{message}"):
                jaxdecode.from_generation_config(config | wrong, [[1]], vocabulary=given)

    @pytest.mark.ci
    def test_under_jit_with_rows_on_a_mesh(self):
        (vocabulary, ids), rng = tokenizer_case("long"), np.random.default_rng(2)
        outputs, stops = random_case(rng, LONG, ids, thinks=False)

        @jax.jit
        def run(script, vocabulary):
            options = {"stop": stops, "vocabulary": vocabulary, "max_new_tokens": STEPS}
            return jaxdecode.generate(*recital(script), **options)

        with jax.set_mesh(make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))):
            result = run(jax.device_put(np.int32(outputs), jax.P("rows")), vocabulary)
        self.assert_stops(result, outputs, stops, LONG)

    @parameterized.parameters(
        ([""], "from 1 to 128 bytes"),
        (["é" * 65], "from 1 to 128 bytes.*got 130"),
        ([b"a"], "a str"),
        (["\ud800"], "valid Unicode"),
        (["a", ["b"]], "a list of texts"),
    )
    def test_bad_texts(self, stop, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            jaxdecode.generate(
                *recital([[1]]), max_new_tokens=1, stop=stop, vocabulary=Vocabulary(LONG)
            )
        with self.assertRaisesRegex((TypeError, ValueError), message):
            reciting_batcher("long").submit(Request([0], 1, stop=stop))

    def test_a_text_needs_a_vocabulary(self):
        with self.assertRaisesRegex(ValueError, "Vocabulary.from_tokenizer"):
            jaxdecode.generate(*recital([[1]]), max_new_tokens=1, stop="a")
