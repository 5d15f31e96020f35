"""The manual's lines for each engine, on stand-ins for what they import."""

import dataclasses
import functools
import math
import re
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode  # noqa: F401  # A patch of sys.modules would forget it, if imported under one.
from tests import manual
from tests.oracles.decoding import log_softmax
from tests.util import make_mesh

pytestmark = pytest.mark.ci

PAGE = manual.ROOT / "docs" / "engines.md"
# Wide enough that one shard of the logits is larger than all the shards' candidates.
ROWS, VOCAB = 8, 32768
# Every row has these tokens, each on another shard, with these probabilities. The rest have none.
IDS, PROBS = [30000, 5, 20000, 9000], np.float32([0.4, 0.3, 0.2, 0.1])
LOGITS = np.full((ROWS, VOCAB), -np.inf, np.float32)
LOGITS[:, IDS] = np.log(PROBS)
# Enough to see every survivor, as the rarest has a probability of 0.1.
DRAWS = 80

_COLLECTIVE = re.compile(r"= (.*?) (?:all-|collective-|reduce-scatter)[\w-]*\(")


class EngineTestCase(absltest.TestCase):
    SECTION = None

    @classmethod
    def run_section(cls, modules, **names):
        """The names that the section defines, given the contents of the modules it imports."""
        with mock.patch.dict(sys.modules, {k: SimpleNamespace(**v) for k, v in modules.items()}):
            for block in manual.blocks("py", PAGE):
                if block.section == cls.SECTION:
                    block.run(names)
        return SimpleNamespace(**names)


def cases(base=EngineTestCase):
    for case in base.__subclasses__():
        yield from (case, *cases(case))


def largest_collective(compiled):
    """In elements, on one device."""
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(_COLLECTIVE.findall(compiled.as_text())))
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def drawn(step):
    """For each row, the ranks of the tokens that `step(key)` gives over many keys."""
    # One call at a time: CPU devices can deadlock with many collectives in flight.
    tokens = [jax.device_get(step(jax.random.key(n)))[0] for n in range(DRAWS)]
    return [sorted({IDS.index(token) for token in row}) for row in np.transpose(tokens)]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["temperature", "top_k", "top_p", "extra"],
    meta_fields=["do_sampling"],
)
@dataclasses.dataclass
class TpuMetadata:
    temperature: jax.Array | None = None
    top_k: jax.Array | None = None
    top_p: jax.Array | None = None
    extra: dict | None = None
    do_sampling: bool = False


class SplitTestCase(EngineTestCase):
    AXES = TYPE = None

    def setUp(self):
        super().setUp()
        self.mesh = make_mesh((2, 4), self.AXES, (self.TYPE,) * 2)
        self.logits = self.put(LOGITS, *self.AXES)

    def put(self, x, *spec):
        return jax.device_put(x, NamedSharding(self.mesh, P(*spec)))

    def per_row(self, values, dtype=np.float32):
        return self.put(np.array(values, dtype), "data")

    def assert_gathers_no_logits(self, compiled):
        self.assertBetween(largest_collective(compiled), 1, LOGITS.size // self.mesh.size - 1)


class TpuInferenceTest(SplitTestCase):
    SECTION = "tpu-inference"
    AXES, TYPE = ("data", "model"), AxisType.Auto

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        axes = SimpleNamespace(MLP_DATA="data", MLP_TENSOR=("model",))
        modules = {
            "tpu_inference.layers.common.sharding": {"ShardingAxisName": axes},
            "tpu_inference.models.common.compiler_options": {"get_sampling_compiler_options": dict},
        }
        cls.lines = cls.run_section(modules)

    def metadata(self):
        return TpuMetadata(
            temperature=self.per_row([-1, 1, 1, -1, 0.5, 1, 1, 1]),
            top_k=self.per_row([0, 3, -1, 0, 0, 1000, 0, 0], np.int32),
            top_p=self.per_row([1, 1, 0.75, 1, 0.8, 1, 1, 1]),
            do_sampling=True,
        )

    def with_requests(self, metadata, seeded, position=10):
        """Seven requests on two ranks, so that row 3 is padding. Request 2 has a min-p."""
        requests = {
            f"r{i}": SimpleNamespace(
                num_computed_tokens=position,
                sampling_params=SimpleNamespace(
                    min_p=0.4 if i == 2 else 0.0, seed=2**40 + 7 if i in seeded else None
                ),
            )
            for i in range(7)
        }
        batch = SimpleNamespace(req_ids=list(requests))
        runner = SimpleNamespace(input_batch=batch, requests=requests)
        scheduled = SimpleNamespace(num_scheduled_tokens=dict.fromkeys(requests, 1))
        return self.lines.with_extra(metadata, runner, scheduled, {0: [0, 1, 2], 1: [3, 4, 5, 6]})

    def compile(self, metadata, *, raw):
        key = jax.random.key(0)
        compiled = self.lines.sample.lower(key, self.mesh, self.logits, metadata, raw).compile()
        self.assert_gathers_no_logits(compiled)
        return compiled

    def test_a_greedy_batch(self):
        metadata = self.with_requests(TpuMetadata(), seeded=[0])
        tokens, logits = self.compile(metadata, raw=False)(jax.random.key(0), self.logits, metadata)
        self.assertEqual(tokens.tolist(), [IDS[0]] * ROWS)
        self.assertTrue(tokens.is_fully_replicated)
        np.testing.assert_array_equal(logits, LOGITS)

    def test_the_engines_own_settings(self):
        metadata = self.metadata()
        sample = self.compile(metadata, raw=True)
        ranks = drawn(lambda key: sample(key, self.logits, metadata))
        self.assertEqual(ranks, [list(range(n)) for n in (1, 3, 3, 1, 2, 4, 4, 4)])
        np.testing.assert_array_equal(sample(jax.random.key(0), self.logits, metadata)[1], LOGITS)

    def test_min_p_seeds_and_processed_logits(self):
        metadata = self.with_requests(self.metadata(), seeded=[5, 6])
        sample = self.compile(metadata, raw=False)
        ranks = drawn(lambda key: sample(key, self.logits, metadata))
        # Min-p comes first in row 2, so that two tokens have 0.78 of what is left.
        self.assertEqual(ranks[:6], [list(range(n)) for n in (1, 3, 2, 1, 2, 4)])
        self.assertLen(ranks[6], 1)
        self.assertEqual(ranks[6], ranks[7])

        key = jax.random.key(0)
        logits = np.asarray(sample(key, self.logits, metadata)[1])
        np.testing.assert_array_equal(logits[0], LOGITS[0])
        np.testing.assert_allclose(jax.nn.softmax(logits[4, IDS]), [0.64, 0.36, 0, 0], rtol=1e-5)

        later = (self.with_requests(self.metadata(), [5, 6], position) for position in range(20))
        tokens = {jax.device_get(sample(key, self.logits, each))[0][6] for each in later}
        self.assertGreater(len(tokens), 1)

    def test_the_nightly_builds_calls(self):
        key, metadata = jax.random.key(0), TpuMetadata()
        # The runner calls the jitted function, and the decode loop the one inside it.
        inner = jax.jit(self.lines.sample.__wrapped__, static_argnames=["mesh", "shard_tokens"])
        for sample in (self.lines.sample, inner):
            tokens, _ = sample(key, self.mesh, self.logits, metadata, shard_tokens=True)
            self.assertEqual(tokens.tolist(), [IDS[0]] * ROWS)
            self.assertTrue(tokens.is_fully_replicated)

    def test_a_gather_would_be_seen(self):
        whole = jax.jit(jnp.negative, out_shardings=NamedSharding(self.mesh, P("data")))
        with self.assertRaises(AssertionError):
            self.assert_gathers_no_logits(whole.lower(self.logits).compile())


class SglangJaxTest(SplitTestCase):
    SECTION = "sglang-jax"
    AXES, TYPE = ("data", "tensor"), AxisType.Explicit

    def compile(self, logits, seeds, *, use_sort):
        """The method as a function of the key and the positions."""
        sampler = type("Sampler", (), {})
        self.run_section({"sgl_jax.srt.layers.sampler": {"Sampler": sampler}})
        every = 1 << 30
        settings = {
            "temperatures": self.per_row([[1], [1], [1], [1], [0.5], [1], [1], [1]]),
            "top_ks": self.per_row([1, 3, every, 3, every, every, every, every], np.int32),
            "top_ps": self.per_row([1, 1, 1, 0.75, 0.8, 1, 1, 1]),
            "min_ps": self.per_row([0, 0, 0.6, 0, 0, 0, 0, 0]),
            "sampling_seeds": seeds,
        }

        def step(logits, settings, key, positions):
            metadata = SimpleNamespace(**settings, positions=positions)
            return sampler()._regular_sampling((logits, metadata, key, use_sort))

        first = self.per_row([0] * ROWS, np.int32)
        compiled = jax.jit(step).lower(logits, settings, jax.random.key(0), first).compile()
        self.assert_gathers_no_logits(compiled)
        return lambda key, positions=first: compiled(logits, settings, key, positions)

    def test_filters_and_logprobs(self):
        step = self.compile(self.logits, None, use_sort=True)
        # In row 3 top-p is measured over the whole row, where two tokens have only 0.7.
        self.assertEqual(drawn(step), [list(range(n)) for n in (1, 3, 2, 3, 2, 4, 4, 4)])
        tokens, logprobs = step(jax.random.key(0))
        self.assertEqual(tokens.sharding.spec, P("data"))
        self.assertEqual(logprobs.sharding.spec, P("data", "tensor"))
        logprobs = np.asarray(logprobs)
        self.assertTrue(np.isfinite(logprobs).all())
        np.testing.assert_allclose(np.exp(logprobs[4, IDS]), PROBS**2 / 0.3, rtol=1e-5)

    def test_seeds(self):
        seeds = self.per_row([1, 1, 1, 1, 1, 1, 7, 7], np.int32)
        step = self.compile(self.logits.astype(jnp.bfloat16), seeds, use_sort=False)
        self.assertEqual([len(ranks) for ranks in drawn(step)], [1] * ROWS)
        positions = (self.per_row([n] * ROWS, np.int32) for n in range(DRAWS))
        results = [jax.device_get(step(jax.random.key(0), each)) for each in positions]
        tokens = np.transpose([tokens for tokens, _ in results])
        self.assertEqual([len(set(row)) for row in tokens], [1, 3, 2, 2, 2, 4, 4, 4])
        np.testing.assert_array_equal(tokens[6], tokens[7])
        self.assertNotEqual(tokens[5].tolist(), tokens[6].tolist())
        self.assertEqual(results[0][1].dtype, jnp.bfloat16)


class KerasHubTest(EngineTestCase):
    SECTION = "keras-hub"

    def test_it_draws_from_logits_with_a_new_seed_each_time(self):
        def seed_generator(seed):  # Keras's seeds are two uint32 words.
            seeds = (jnp.array([7, n], jnp.uint32) for n in range(DRAWS))
            return SimpleNamespace(next=seeds.__next__)

        modules = {
            "keras": {"random": SimpleNamespace(SeedGenerator=seed_generator)},
            "keras_hub": {"samplers": SimpleNamespace(Sampler=object)},
        }
        sampler = self.run_section(modules, model=mock.Mock()).model.compile.call_args[1]["sampler"]
        ranks = drawn(lambda _: [sampler.get_next_token(sampler.compute_probabilities(LOGITS))])
        # At a temperature of 0.8, the first three tokens have 0.92.
        self.assertEqual(ranks, [[0, 1, 2]] * ROWS)


class TunixTest(EngineTestCase):
    SECTION = "tunix"

    def setUp(self):
        super().setUp()
        self.sampler, self.common = SimpleNamespace(), SimpleNamespace()
        modules = {"tunix.generate": {"sampler": self.sampler}, "tunix.rl": {"common": self.common}}
        self.run_section(modules)

    def test_sampling(self):
        logits, sample = np.stack([LOGITS[:, ::-1], LOGITS], 1), self.sampler.sample_top_p
        self.assertEqual(drawn(lambda key: sample(logits, key, 0.5, 0.8, None)), [[0, 1]] * ROWS)
        tokens, logprobs = sample(logits, jax.random.key(0), 0.5, 0.8, 1, return_logprobs=True)
        self.assertEqual(tokens.tolist(), [IDS[0]] * ROWS)
        np.testing.assert_allclose(np.exp(logprobs), 0.16 / 0.3, rtol=1e-5)

    def test_the_trainers_logprobs(self):
        rng = np.random.default_rng(0)
        hidden, head = np.float32(rng.normal(size=(2, 3, 8))), np.float32(rng.normal(size=(8, 512)))
        ids = rng.integers(512, size=(2, 3), dtype=np.int32)
        config = SimpleNamespace(use_tied_embedding=False)
        model = SimpleNamespace(config=config, lm_head=SimpleNamespace(w=head))
        with jax.set_mesh(make_mesh((2, 2), ("fsdp", "tp"), (AxisType.Auto,) * 2)):
            compute = functools.partial(self.common.compute_chunked_logps, model)
            logprobs, entropy = jax.jit(lambda x: compute(x, ids, 0.7, 2, True))(hidden)
        expected = np.apply_along_axis(log_softmax, -1, hidden @ head / 0.7)
        chosen = np.take_along_axis(expected, ids[..., None], -1)[..., 0]
        np.testing.assert_allclose(logprobs, chosen, atol=1e-4)
        np.testing.assert_allclose(entropy, -(np.exp(expected) * expected).sum(-1), atol=1e-4)


class MaxTextTest(EngineTestCase):
    SECTION = "MaxText"

    def test_each_algorithm(self):
        utils = SimpleNamespace()
        self.run_section({"maxtext.inference": {"inference_utils": utils}})
        kept = {"greedy": 1, "weighted": 4, "nucleus": 3, "topk": 3, "composite": 2}
        for algorithm, count in kept.items():
            how = {"algorithm": algorithm, "topk": 3, "nucleus_topp": 0.75}
            ranks = drawn(lambda key, how=how: [utils.sampling(LOGITS, key, **how)])
            self.assertEqual(ranks, [list(range(count))] * ROWS, algorithm)


if __name__ == "__main__":
    absltest.main()
