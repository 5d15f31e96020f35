"""Bad arguments get an error that names the op, the argument and what it needs."""

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode as jd

pytestmark = pytest.mark.quick

KEY = jax.random.key(0)
X = np.zeros((2, 5), np.float32)

FLAT = r"must be a list of sequences of ids: \[\[3, 4\]\] is one .* \[\[3\], \[4\]\] has"


def generate(step_fn=lambda state, _: (X, state), state=None, **options):
    return jd.generate(KEY, step_fn, state, X, max_new_tokens=2, **options)


def serve(model_fn=None, **options):
    sizes = {"max_slots": 2, "max_len": 4, "token_budget": 2, "vocab_size": 5}
    batcher = jd.Batcher(model_fn or max, max, None, None, **sizes)
    batcher.submit(jd.Request([1], 1, **options))
    batcher.step()


class Newest(jd.Rule):
    count: int

    def bans(self, history):
        return history.newest(self.count)


BAD_VALUES = [
    (lambda: generate(stop=[3, 4]), f"stop {FLAT}"),
    (lambda: generate(bad_words=np.array([3, 4])), f"bad_words {FLAT}"),
    (lambda: serve(stop="."), "stop must be ids, unless Batcher has vocabulary="),
    (lambda: serve(stop=[3, 4]), f"stop {FLAT}"),
    (lambda: serve(banned_tokens=[3, 4]), f"banned_tokens {FLAT}"),
    (lambda: generate(lambda n, _: (n, X), 0), r"look swapped: return a pair \(logits, state\)"),
    (lambda: jd.top_k(X, 6), "top_k: k must be from 0 to 5; got 6"),
    (lambda: jd.top_k(1.0, 1), r"top_k: x must be of shape \[..., V\]; got shape \(\)"),
    (lambda: jd.top_k(X, 1, implementation="cuda"), "implementation must be one of 'auto'"),
    (lambda: jd.min_p_filter(X[:, :0], 0.1), "min_p_filter: probs must be from 1 to"),
    (lambda: jd.min_p_filter(X, [0.1, 1.5]), "min_p must be from 0 to 1; got 1.5"),
    (
        lambda: jd.min_p_filter(X, np.zeros((2, 1))),
        r"min_p .* \(2,\), or broadcast to it.*; got",
    ),
    (lambda: jd.beam_top_k(X, [0.0], 1), r"beam_scores .* K = 2; got shape \(1,\)"),
    (lambda: jd.beam_top_k(X[:0], [], 1), "at least one beam"),
    (lambda: jd.sample(KEY, X, temperature=-1), "sample: temperature must be at least 0"),
    (lambda: jd.sample(KEY, X, temperature=1e39), "finite in float32; got 1e.39"),
    (lambda: jd.beam_top_k(X, [0, 0], 2**31), "k must be from 1 to 2147483647"),
    (lambda: jd.sample(KEY, X, top_p=np.nan), "top_p must be from 0 to 1; got nan"),
    (lambda: jd.sample(jax.random.split(KEY, 1), X), r"key must be one key, or .* shape \(2,\)"),
    (lambda: jd.top_logprobs(X, 9), "top_logprobs: n must be from 0 to 5"),
    (lambda: jd.verify_draft(KEY, X, [1, 2]), "draft_tokens .* n = 1"),
    (lambda: jd.rebuild_padding(X, [1, -1]), "rebuild_padding: seq_lens must be at least 0"),
    (lambda: jd.rebuild_padding(X, [1, 2]), "at most the 2 rows of packed; got a total of 3"),
    (lambda: jd.remove_padding(X, [1, 6]), "seq_lens must be from 0 to 5; got 6"),
    (lambda: jd.restore_padding(X, [0, 0], max_len=2**30), r"max_len must be .* under 2\*\*30"),
]
BAD_TYPES = [
    (lambda: generate(lambda state, _: (state, X)), "step_fn's logits .* look swapped"),
    (lambda: serve(lambda _, cache, batch: (cache, X)), r"swapped: return a pair \(hidden, cache"),
    (lambda: jd.Request([1], 1, top_n=5), r"'top_n'. It is the Batcher's keyword"),
    (lambda: jd.Batcher(top_p=0.5), r"'top_p'. It is the Request's keyword"),
    (lambda: jd.top_k(X.astype(np.int32), 1), "x must be float32, bfloat16 or float16; got dtype"),
    (lambda: jd.top_k([[1.0], [1.0, 2.0]], 1), "x must be an array; got a ragged"),
    (lambda: generate(prompt_tokens=[[1], [1, 2]]), "prompt_tokens .* padded with -1; got a rag"),
    (lambda: generate(prompt_tokens="Hi"), "prompt_tokens .* ids, from your tokenizer; got 'Hi'"),
    (lambda: generate(automaton=[None]), "To join several, use Automaton.stack; got list"),
    (lambda: generate(do_sample=False), "'do_sample'. Pass temperature=0"),
    (lambda: jd.generate(KEY, max, None, X, max_new_tokens=[1, 2]), "pass token_limits too"),
    (lambda: jd.next_token(KEY, X, logit_bias={}), r"'logit_bias'. Pass bias_ids=\[id\] and"),
    (lambda: jd.Request([1], 1, bias_ids=[1]), "'bias_ids'. Pass bias={id: value}"),
    (lambda: jd.Request([1], 1, prompt_tokens=[1]), "Pass the ids as prompt"),
    (lambda: jd.sample(KEY, X, repetition=2), "'repetition'. It is a keyword of next_token"),
    (lambda: jd.Batcher.from_model(max, max, 0, 0, max_slots=1), "missing .* 'max_len'"),
    (lambda: jd.top_k(X, 2.0), "k must be an int; got 2.0"),
    (lambda: jax.jit(jd.top_k)(X, 2), "k must be a Python int.*static_argnames"),
    (lambda: jd.sample(0, X), "key must be a PRNG key"),
    (lambda: jd.sample(KEY, X, top_k=0.9), "top_k must be of an integer dtype"),
    (lambda: jd.sample(KEY, X, topp=0.5), "sample: .* 'topp'. Did you mean 'top_p'"),
    (lambda: jd.apply_penalties(X, [], [], presense=1), "apply_penalties: .* 'presence'"),
    (lambda: jd.generate(KEY, None, None, X, repetiton=2), "generate: .* mean 'repetition'"),
    (lambda: jd.Request([1], 1, minp=0.1), "Request: .* mean 'min_p'"),
    (lambda: jd.Batcher(min_p_frist=True), "Batcher: .* mean 'min_p_first'"),
    (lambda: jd.sample(KEY, X, min_p_first=1), "min_p_first must be True or False"),
    (lambda: jd.filter_logits(X, temprature=1), "'temprature'. Did you mean 'temperature'"),
]


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(BAD_VALUES)
    def test_bad_values(self, call, message):
        self.assertRaisesRegex(ValueError, message, call)

    @parameterized.parameters(BAD_TYPES)
    def test_bad_types(self, call, message):
        self.assertRaisesRegex(TypeError, message, call)

    def test_a_traced_field_that_decides_a_shape(self):
        with pytest.raises(TypeError, match='unless its metadata has "static": True'):
            generate(rules=[Newest(2)])

    @parameterized.parameters(
        (lambda x: jd.sample(KEY, x),),
        (lambda x: jd.next_token(KEY, x),),
        (lambda x: jd.logprobs(x, 0),),
        (lambda x: jd.score(x, X.T, 0),),
        (lambda x: jd.generate(KEY, lambda s, _: (s, s), x, x, max_new_tokens=2),),
    )
    def test_a_symbolic_batch(self, call):
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5"), np.float32)
        with self.assertRaisesRegex(ValueError, r"export once for each batch size; .* \(b,\)"):
            jax.export.export(jax.jit(call))(rows)


if __name__ == "__main__":
    absltest.main()
