"""The compiled kernels, emulated, agree with XLA. `make test TIER=full` adds many shapes."""

import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxdecode
from jaxdecode.bench import compiled
from jaxdecode.core.backend import Backend, Path
from jaxdecode.ops.sample import row_keys
from jaxdecode.ops.shard_summary import of_shard
from jaxdecode.ops.step.fused import draw
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.report import Report
from jaxdecode.sampling.settings import SamplingSettings
from tests.ops.test_beam_top_k import masked_beams, random_masks
from tests.ptx.launch import compile_kernel, emulated
from tests.ptx.memory import Fault
from tests.step_cases import BIAS, EVERY_EDIT, random_case
from tests.util import FULL

pytestmark = [pytest.mark.kernel, pytest.mark.compiler, pytest.mark.ci]

F32, BF16, F16 = "float32", "bfloat16", "float16"
GPUS = {gpu.name: gpu for gpu in (compiled.H100, *compiled.OTHER_GPUS)}
GPU = GPUS[os.getenv("JAXDECODE_TEST_GPU", compiled.H100.name)]

# Temperature, top-k, top-p and min-p: each takes its own way through the sampler.
SETTINGS = [
    (0.0, 0, 1.0, 0.0),
    (0.8, 50, 0.9, 0.0),
    (1.0, 256, 1.0, 0.02),
    (1.0, 0, 1.0, 0.0),
    (1.3, 0, 0.9, 0.0),
    (1.0, 0, 0.01, 0.0),
    (2.0, 300, 0.7, 0.0),
    (0.7, 0, 1.0, 0.1),
    (1.0, 0, 0.6, 0.05),
]


def cases(quick, full):
    return parameterized.named_parameters(
        ("_".join(map(str, case)), *case) for case in quick + (full if FULL else [])
    )


def awkward_rows(width, dtype):
    """Rows that can be sampled, then three that cannot."""
    rng = np.random.default_rng(width)

    def normal():
        return rng.normal(size=width)

    def spoiled(value):
        return np.where(np.arange(width) == width - 1, value, normal())

    rows = [
        3 * normal(),
        normal() - 40,
        np.round(normal()),  # Ties, with both zeros among them.
        np.full(width, -1.5),
        np.where(np.arange(width) >= width - 3, normal(), -np.inf),
        np.linspace(-8, 8, width),
        spoiled(np.nan),
        spoiled(np.inf),
        np.full(width, -np.inf),
    ]
    return np.stack(rows).astype(jnp.dtype(dtype))


def mixed_batches(width, dtype):
    """Batches that give each row its own setting, and another in each batch."""
    logits = awkward_rows(width, dtype)
    for turn in (1, 2, 5, 7) if FULL and width < 10_000 else (1, 2):
        columns = zip(*(SETTINGS[turn:] + SETTINGS[:turn]), strict=True)
        names = "temperature", "top_k", "top_p", "min_p"
        yield logits, dict(zip(names, map(jnp.asarray, columns), strict=True))


def setUpModule():
    if reason := compiled.unavailable():
        pytest.skip(reason)


class KernelsTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.log = cls.enterClassContext(emulated(GPU))

    def assert_agrees(self, op, *args, tolerance=0.0, **kwargs):
        self.log.clear()
        actual = jax.device_get(op(*args, **kwargs, implementation="interpret"))
        self.assertNotEmpty(self.log)
        expected = op(*args, **kwargs, implementation="xla")
        for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            self.assertEqual(a.dtype, e.dtype)
            near = 0 if a.dtype.kind == "i" else tolerance
            np.testing.assert_allclose(np.float64(a), np.float64(e), rtol=near, atol=near)

    @cases(
        [(4096, BF16, 6), (2307, F32, 130)],
        [(1, F32, 6), (129, F16, 127), (1000, BF16, 128), (4098, "int32", 7), (50257, BF16, 6)],
    )
    def test_rebuild_padding(self, width, dtype, count):
        rng = np.random.default_rng(0)
        lengths = rng.integers(0, 3, count)
        lengths[:2], lengths[-3:] = (2, 0), (-1, 1, 2**31 - 1)
        packed = jnp.asarray(100 * rng.normal(size=(2 * count, width)), dtype)
        op = jax.jit(jaxdecode.rebuild_padding, static_argnames="implementation")
        self.assert_agrees(op, packed, jnp.asarray(lengths, jnp.int32))

    @cases([(130, F16)], [(1, F32), (2048, BF16), (4225, F32), (256, "int32")])
    def test_remove_padding(self, width, dtype):
        padded = jnp.asarray(20 * np.random.default_rng(0).normal(size=(3, 4, width)), dtype)
        self.assert_agrees(jaxdecode.remove_padding, padded, [3, 0, 4], capacity=9)

    @cases(
        [(8448, BF16)],
        [
            (8323, F16),
            (1, F32),
            (129, BF16),
            (1000, F16),
            (50257, F32),
            (151936, BF16),
            (262144, F32),
        ],
    )
    def test_min_p_filter(self, width, dtype):
        logits = awkward_rows(width, dtype)
        probs = np.exp(np.float32(logits) - 8).astype(logits.dtype)
        for rows, min_p in itertools.product((probs, logits), (0.0, 0.3) if FULL else (0.3,)):
            self.assert_agrees(jaxdecode.min_p_filter, rows, min_p)

    @cases(
        [(8448, F32, 50), (600_001, F16, 100)],
        [
            (1, F32, 1),
            (129, BF16, 129),
            (1000, F16, 256),
            (50257, BF16, 50),
            (151936, BF16, 256),
            (262144, F32, 8),
        ],
    )
    def test_top_k(self, width, dtype, k):
        self.assert_agrees(jaxdecode.top_k, awkward_rows(width, dtype), k)

    @cases(
        [(1001, BF16, 3, 8, True)],
        [
            (1, F32, 2, 2, True),
            (129, F16, 31, 256, True),
            (1000, F32, 1, 5, False),
            (8192, BF16, 64, 128, False),
            (50257, F32, 4, 8, True),
            (151936, BF16, 4, 8, True),
            (262144, F16, 2, 256, False),
            (600_001, BF16, 2, 8, True),
        ],
    )
    def test_beam_top_k(self, width, dtype, beams, k, normalize):
        rows, rng = awkward_rows(width, dtype), np.random.default_rng(0)
        usable, equal, sparse, bad = [0, 1, 2, 4, 5, 8], [3], [4, 8], [6, 0]
        logits = rows[np.stack([np.resize(ids, beams) for ids in (usable, equal, sparse, bad)])]
        scores = -rng.random((4, beams), np.float32)
        scores[0, 1::5], scores[1] = -np.inf, -2
        self.assert_agrees(
            jaxdecode.beam_top_k, logits, scores, k, normalize=normalize, tolerance=1e-5
        )

    @cases([(1001, BF16, 3)], [(50257, F32, 1), (8192, F16, 40)])
    def test_beams_under_a_bitmask(self, width, dtype, beams):
        rng = np.random.default_rng(0)
        logits = awkward_rows(width, dtype)[np.resize([0, 1, 2, 4, 5, 8], (2, beams))]
        scores, (_, words) = -rng.random((2, beams), np.float32), random_masks(rng, logits.shape)
        self.assert_agrees(masked_beams, logits, scores, words, 9, tolerance=1e-5)

    @cases(
        [(8323, BF16, False)],
        [
            (1, F32, False),
            (129, F16, True),
            (1000, F32, True),
            (50257, F32, False),
            (151936, BF16, False),
            (262144, F16, True),
            (600_001, BF16, False),
        ],
    )
    @pytest.mark.quick("8323_bfloat16_False")
    def test_sample(self, width, dtype, min_p_first):
        for seed, (logits, settings) in enumerate(mixed_batches(width, dtype)):
            key = jax.random.key(seed)
            self.assert_agrees(jaxdecode.sample, key, logits, **settings, min_p_first=min_p_first)

    @cases(
        [(1024, F32, True)],
        [(1, BF16, False), (129, F32, False), (8323, F16, False), (151936, BF16, True)],
    )
    def test_filter_logits(self, width, dtype, min_p_first):
        for logits, settings in mixed_batches(width, dtype):
            self.assert_agrees(jaxdecode.filter_logits, logits, **settings, min_p_first=min_p_first)

    @cases(
        [(16500, BF16, True)],
        [(1, F32, True), (129, F16, True), (8192, F32, False), (37984, BF16, True)],
    )
    def test_summary_of_a_shard(self, width, dtype, shifted):
        logits = jnp.asarray(awkward_rows(width, dtype))
        scale = jnp.linspace(0.5, 2, len(logits))
        phase = jnp.array([0, 1, 127, 64, 96, 5, 33, 2, 100])

        def summarise(implementation):
            maxima, masses = of_shard(
                logits, scale, phase if shifted else None, backend=Backend(Path(implementation))
            )
            return maxima, jnp.where(maxima == jnp.inf, 0, masses)  # A bad group has no mass.

        self.assert_agrees(summarise, tolerance=1e-5)

    @cases(
        [(8323, BF16, "every", "filtered", 5, 130), (4096, F32, "bitmask", "raw", 3, 0)],
        [
            (1, F32, "every", "raw", 1, 2),
            (129, F16, "bias", "filtered", 129, 0),
            (1000, BF16, "none", "raw", 2, 64),
            (151936, BF16, "every", "filtered", 5, 1024),
            (262208, F32, "every", None, 0, 0),
        ],
    )
    def test_next_token(self, width, dtype, edits, report, top_n, max_kept):
        names = {"every": EVERY_EDIT, "bitmask": ["bitmask"], "bias": BIAS, "none": []}[edits]
        asked = {"report": report, "top_n": top_n, "max_kept": max_kept}
        for seed in range(2):
            # A wide row has more ids in this history than the patch counts in one turn.
            keys, logits, edits, settings = random_case(seed, 9, width, dtype, names, (9000, 700))
            logits = awkward_rows(width, dtype) if seed else logits
            self.assert_agrees(
                jaxdecode.next_token, keys, logits, **edits, **settings, **asked, tolerance=2e-5
            )

    @cases([(1000, BF16, True)], [(129, F32, False), (151936, BF16, True)])
    def test_a_loops_lists_of_bans_and_amounts(self, width, dtype, with_others):
        names = (*BIAS, "prompt_tokens", "output_tokens") if with_others else ()
        _, logits, lists, _ = random_case(0, 9, width, dtype, names, (9000, 50))
        banned = random_case(0, 9, width, dtype, ["prompt_tokens"], (20, 0))[2]["prompt_tokens"]
        logits[4, banned[4].clip(0, width - 1)] = np.nan  # A ban must not hide it.
        rng = np.random.default_rng(0)
        added_ids = np.int32([rng.permutation(np.arange(-1, width))[:100] for _ in range(9)])
        added = rng.normal(0, 9, added_ids.shape).astype(np.float32)
        edits = Edits(**lists, banned_ids=banned, added_ids=added_ids, added=added)
        penalties = Penalties(*jnp.float32([1.5, 0.25, 1])) if with_others else Penalties()
        keys, greedy = row_keys(jax.random.key(0), (9,)), SamplingSettings(greedy=True)

        def best(implementation):
            backend = Backend(Path(implementation))
            return draw(keys, jnp.asarray(logits), greedy, edits, penalties, Report(), backend)

        self.assert_agrees(best)


class OtherGpusTest(parameterized.TestCase):
    """`"auto"` takes the kernels on these too, so their own PTX must run as well."""

    @parameterized.named_parameters((gpu.name, gpu) for gpu in compiled.OTHER_GPUS)
    def test_kernels(self, gpu):
        if jax.__version_info__ < (0, 12, 1):
            self.skipTest("this JAX lowers the kernels for the H100 alone")
        # A process can compile for one architecture only.
        command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::KernelsTest"]
        env = os.environ | {"JAXDECODE_TEST_GPU": gpu.name, "JAXDECODE_TEST_TIER": "ci"}
        # The second is the dearest, and a cheaper case runs that kernel too.
        cases = "not 600001" if FULL else "not 600001 and not every_filtered"
        subprocess.run([*command, "-k", cases], env=env, check=True)


class EmulatorTest(parameterized.TestCase):
    """Kernels with a fault that the compiler accepts."""

    def setUp(self):
        super().setUp()
        from pallas_kernels import tiles

        self.tiles = tiles

    def compile(self, body, x, out_shape, scratch=()):
        out_type = jax.ShapeDtypeStruct(out_shape, x.dtype)
        kernel = compile_kernel(self.tiles.launch(body, out_type, {"block": 1}, scratch), x)
        return kernel, lambda x: kernel([x], [out_type])[0][0]

    def test_a_tiled_load_from_an_odd_row_is_misaligned(self):
        from jax.experimental.pallas import mosaic_gpu as plgpu

        def copy(_, x, out):
            layout = plgpu.Layout.TILED(
                plgpu.Tiling(((512,), (128,), (4,))),
                warp_dims=(-3,),
                lane_dims=(-2,),
                vector_dim=-1,
            )
            out[...] = self.tiles.load(x.at[1, :512], layout)

        even, odd = (np.arange(2 * n, dtype=np.float32).reshape(2, n) for n in (516, 513))
        np.testing.assert_array_equal(self.compile(copy, even, (512,))[1](even), even[1, :512])
        with self.assertRaisesRegex(Fault, "misaligned 16-byte access"):
            self.compile(copy, odd, (512,))[1](odd)

    def test_a_comparison_that_becomes_unsigned_shows(self):
        def clamp(_, x, out):
            values = self.tiles.load_lanes(x, 0)
            out[...] = jnp.maximum(jnp.where(values == 9, 5, values), self.tiles.fill(1))

        x = np.arange(-64, 64, dtype=np.int32)
        kernel, run = self.compile(clamp, x, (128,))
        # A scalar in the middle of `where` loses the sign, up to JAX 0.12.1 at least.
        unsigned = any(instruction.opcode == "max.u32" for instruction in kernel.code)
        right = np.maximum(np.where(x == 9, 5, x), 1)
        np.testing.assert_array_equal(run(x) != right, unsigned & (x < 0))

    def test_a_missing_barrier(self):
        from jax.experimental.pallas import mosaic_gpu as plgpu

        def rotate(_, x, out, stage):
            stage[...] = self.tiles.load(x, self.tiles.LANES)
            out[...] = self.tiles.load_lanes(stage, 32)

        x = np.arange(256, dtype=np.int32)
        kernel, run = self.compile(rotate, x, (128,), [plgpu.SMEM((256,), jnp.int32)])
        np.testing.assert_array_equal(run(x), x[32:160])
        kernel, run = self.compile(rotate, x, (128,), [plgpu.SMEM((256,), jnp.int32)])
        kernel.code = [i for i in kernel.code if i.opcode != "bar.sync"]
        with self.assertRaisesRegex(Fault, "no barrier"):
            run(x)

    def test_overruns_and_unwritten_output(self):
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import mosaic_gpu as plgpu

        def move(_, x, out, stage):
            stage[pl.ds(x[1], 128)] = self.tiles.load_lanes(x, x[0])
            values = self.tiles.load_lanes(stage, 0)
            out[pl.ds(0, 128)] = values
            out[pl.ds(x[2], 128)] = values

        def offsets(*three):
            return np.array([*three] + [7] * 253, np.int32)

        _, run = self.compile(move, offsets(0, 0, 0), (256,), [plgpu.SMEM((128,), jnp.int32)])
        np.testing.assert_array_equal(run(offsets(128, 0, 128)), np.full(256, 7))
        for x, message in [
            (offsets(129, 0, 128), "out of bounds.*argument 0"),
            (offsets(-1, 0, 128), "out of bounds.*argument 0"),
            (offsets(128, 4096, 128), "out of bounds.*shared memory"),
            (offsets(128, 0, 129), "out of bounds.*argument 1"),
            (offsets(128, 0, 127), "never written"),
            (offsets(0, 0, 127), "two values"),
        ]:
            with self.assertRaisesRegex(Fault, message):
                run(x)
