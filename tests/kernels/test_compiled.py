"""What the ops compile to for GPUs that are not here.

The ops share one launch mechanism, so most tests try those that compile quickly.
`make test TIER=full` tries them all.
"""

import contextlib
import functools
import importlib
import math
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode
from jaxdecode.bench import compiled, machine_code
from jaxdecode.bench.suites.next_token import every_edit
from jaxdecode.bench.suites.sample import row_params
from tests.ptx.machine import Kernel
from tests.ptx.memory import GlobalMemory
from tests.util import FULL

pytestmark = [pytest.mark.kernel, pytest.mark.compiler, pytest.mark.ci]

ROWS, ALIGNED, ODD = 32, 151936, 151937
BEAMS = 4
BF16, F32, I32 = jnp.bfloat16, jnp.float32, jnp.int32
HLO_TYPES = {"bf16": BF16, "f16": jnp.float16, "f32": F32, "s32": I32, "u32": jnp.uint32}


def sample(logits, keys, temperature, top_k, top_p, min_p, **kwargs):
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    return jaxdecode.sample(keys, logits, **settings, **kwargs)


OPS = {
    "rebuild_padding": jaxdecode.rebuild_padding,
    "min_p_filter": jaxdecode.min_p_filter,
    "top_k": functools.partial(jaxdecode.top_k, k=50),
    "beam_top_k": functools.partial(jaxdecode.beam_top_k, k=2 * BEAMS),
    "sample": sample,
}
MOST_LAUNCHES = {"rebuild_padding": 1, "min_p_filter": 2, "top_k": 2, "beam_top_k": 2, "sample": 2}
OVER_VOCABULARY = [name for name in OPS if name != "rebuild_padding"]


def operands(name, width=ALIGNED, dtype=BF16, rows=ROWS):
    batch = (rows // BEAMS, BEAMS) if name == "beam_top_k" else (rows,)
    key = jax.eval_shape(jax.random.key, 0).dtype
    per_row = {"rebuild_padding": [I32], "top_k": [], "sample": [key, F32, I32, F32, F32]}
    others = [jax.ShapeDtypeStruct(batch, t) for t in per_row.get(name, [F32])]
    return jax.ShapeDtypeStruct((*batch, width), dtype), *others


def placed(x, mesh, *spec):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P(*spec)))


def stacked(args, count):
    return [jax.ShapeDtypeStruct((count, *x.shape), x.dtype) for x in args]


def cases(quick, full=()):
    chosen = dict.fromkeys([*quick, *(full if FULL else ())])
    tuples = (case if isinstance(case, tuple) else (case,) for case in chosen)
    return parameterized.named_parameters(("_".join(map(str, case)), *case) for case in tuples)


@contextlib.contextmanager
def watching_signedness():
    """Yields, for each integer that Mosaic GPU lowers, its primitive and whether it kept its sign.

    The backend tracks signedness apart from the type, and some of its rules lose it in silence.
    """
    from jax._src.pallas.mosaic_gpu import lowering

    importlib.import_module("jax.experimental.pallas.mosaic_gpu")  # Registers the other rules.
    seen = []

    def watch(primitive, rule):
        @functools.wraps(rule)
        def watched(ctx, *args, **kwargs):
            result = rule(ctx, *args, **kwargs)
            values = result if primitive.multiple_results else [result]
            for value, aval in zip(values or (), ctx.avals_out, strict=False):
                if getattr(value, "is_signed", None) is not None:
                    seen.append((primitive.name, value.is_signed == (aval.dtype.kind == "i")))
            return result

        return watched

    with contextlib.ExitStack() as stack:
        for rules in lowering.mosaic_lowering_rules.values():
            stack.enter_context(mock.patch.dict(rules, {p: watch(p, r) for p, r in rules.items()}))
        yield seen


@functools.cache
def on_one_gpu(name, width, dtype):
    with watching_signedness() as seen:
        return compiled.describe(OPS[name], *operands(name, width, dtype)), seen


def emulate_row(program, row, rows):
    """Runs one row's blocks of each kernel on equal logits, and yields the memory that they saw."""
    calls = [line for line in program.hlo.splitlines() if '"mosaic_gpu_v2"' in line]
    for kernel in map(Kernel, program.kernels):
        [call] = [call for call in calls if f"{kernel.name}_mosaic_gpu" in call]
        shapes = re.search(r"= (.*?) custom-call.*?constraints=\{(.*?\})\}", call).groups()
        outputs, inputs = (
            [
                # Untouched zeros take no memory. Ones make a length or a top-k valid.
                (np.ones if kind == "s32" else np.zeros)(
                    [int(n) for n in dims.split(",")], HLO_TYPES[kind]
                )
                for kind, dims in re.findall(r"(\w+)\[([\d,]+)\]", text)
            ]
            for text in shapes
        )
        memory, each = GlobalMemory(inputs, outputs), kernel.blocks / rows
        for block in range(math.floor(row * each), math.ceil((row + 1) * each)):
            kernel.run_block(memory, block)
        yield memory


def setUpModule():
    if reason := compiled.unavailable():
        pytest.skip(reason)


class CompiledTestCase(parameterized.TestCase):
    def assert_lean(self, name, program):
        self.assertLen(program.kernels, 1 if name == "rebuild_padding" else 2)
        self.assertLessEqual(program.launches, MOST_LAUNCHES[name])
        self.assertEqual((program.loops, program.spills, program.collectives), (0, 0, ()))

    def assert_fits_every_gpu(self, program):
        least = min(gpu.shared_kib for gpu in compiled.OTHER_GPUS) * 1024
        self.assertLessEqual(max(Kernel(k).shared_bytes for k in program.kernels), least)


class OneGpuTest(CompiledTestCase):
    @cases(
        [(name, ALIGNED, "bfloat16") for name in OPS] + [(name, ODD, "bfloat16") for name in OPS],
        [
            (name, w, dtype)
            for name in OPS
            for w in (ALIGNED, ODD)
            for dtype in ("bfloat16", "float32", "float16")
        ],
    )
    @pytest.mark.quick("sample_151936_bfloat16")
    def test_program(self, name, width, dtype):
        program, signs = on_one_gpu(name, width, dtype)
        self.assert_lean(name, program)
        self.assertLess(program.scratch, 0.1 * ROWS * width * jnp.dtype(dtype).itemsize)
        self.assertNotRegex(program.hlo, r" sort\(|cub|Sort")
        # Only the kernels may make or read anything as wide as the logits.
        wide = re.findall(rf"(?m)^ +(?:ROOT )?%\S+ = \S*\b{width}\]\S* ([a-z\-]+)\(", program.hlo)
        self.assertContainsSubset(wide, ["parameter", "bitcast", "custom-call"])
        self.assertLessEqual(wide.count("parameter"), 1)
        self.assertNotRegex("".join(program.kernels), "ldmatrix|stmatrix")
        self.assertNotEmpty(signs)
        self.assertEmpty({primitive for primitive, kept in signs if not kept})

        if width == ALIGNED:
            [streaming] = [k for k in program.kernels if re.search(r"entry (summary|copy_row)", k)]
            self.assertRegex(streaming, r"\bld(\.global)?(\.nc)?\.(v4\.b32|v2\.b64)")
            self.assertEqual(program.widest_load, 16)
        else:
            # The emulator faults on a load wider than its alignment, and this row starts oddly.
            for memory in emulate_row(program, 1, ROWS):
                self.assertIn(0, memory.lowest)

    def test_the_sampler_is_small(self):
        kernels = on_one_gpu("sample", ALIGNED, "bfloat16")[0].kernels
        self.assertBetween(max(map(machine_code.size, kernels)), 2**14, 75 * 1024)

    def test_a_python_top_k_leaves_only_the_race(self):
        def race(logits, keys, **options):
            return jaxdecode.sample(keys, logits, top_k=50, top_p=0.9, **options)

        args = operands("sample")[:2]
        program = compiled.describe(race, *args)
        self.assert_lean("sample", program)
        self.assertLess(max(map(machine_code.size, program.kernels)), 50 * 1024)
        program = compiled.describe(functools.partial(race, implementation="xla"), *args)
        self.assertEqual(program.loops, 0)

    def test_a_setting_that_is_absent_or_off_adds_no_code(self):
        def code(**settings):
            def fn(logits, keys):
                return jaxdecode.sample(keys, logits, **settings)

            program = compiled.describe(fn, *operands("sample")[:2])
            self.assertEqual(program.launches, 2)
            return {k.name: [i.text for i in k.code] for k in map(Kernel, program.kernels)}

        plain = code()
        self.assertEqual(code(temperature=1, top_k=ALIGNED, top_p=1.0, min_p=None), plain)
        greedy, min_p = code(temperature=0), code(min_p=0.1)
        self.assertNotIn("ex2", str(greedy))
        self.assertNotIn("clz", str(min_p))  # It has no histogram.
        sizes = [len(kernels["select_token"]) for kernels in (greedy, plain, min_p)]
        self.assertTrue(3 * sizes[0] < sizes[1] < sizes[2], sizes)

    @cases([("no_edit", ALIGNED), ("every_edit", ALIGNED)], [("every_edit", 9 * 2**15 - 1)])
    def test_the_whole_step(self, name, width):
        def step(logits, keys, edits, settings):
            return jaxdecode.next_token(keys, logits, **edits, **settings, top_n=5)

        edits = every_edit(64, width) if name == "every_edit" else {}
        args = *operands("sample", width, rows=64)[:2], edits, row_params((64,))
        with watching_signedness() as signs:
            program = compiled.describe(step, *args)
        self.assertEqual((program.launches, program.loops), (3 if edits else 2, 0))
        self.assertEqual(program.spills, 0)
        self.assertLess(program.scratch, 0.25 * 64 * width * 2)
        self.assertEmpty({primitive for primitive, kept in signs if not kept})
        self.assert_fits_every_gpu(program)

    @cases([0, 64])
    def test_the_gradient_stores_nothing_as_wide_as_the_logits(self, max_kept):
        def objective(logits, tokens, kept):
            scores = jaxdecode.logprobs(logits, tokens, kept=kept, temperature=0.7)
            return (scores + jaxdecode.entropy(logits, kept=kept, temperature=0.7)).sum()

        logits, tokens = operands("rebuild_padding", rows=2048)
        kept = jax.ShapeDtypeStruct((2048, max_kept), I32) if max_kept else None
        program = compiled.describe(jax.value_and_grad(objective), logits, tokens, kept)
        self.assertLess(program.scratch, logits.size * 2 / 4)

    @cases([64], [0])
    def test_score_holds_one_chunks_logits(self, max_kept):
        def objective(*operands, kept):
            scored = jaxdecode.score(*operands, kept=kept, temperature=0.7)
            return (scored.logprob + scored.entropy).sum()

        shapes = ((2**17, 2048), BF16), ((2048, ALIGNED), BF16), ((2**17,), I32)
        kept = jax.ShapeDtypeStruct((2**17, max_kept), I32) if max_kept else None
        program = compiled.describe(
            lambda kept, *xs: jax.value_and_grad(objective, (0, 1))(*xs, kept=kept),
            kept,
            *(jax.ShapeDtypeStruct(*shape) for shape in shapes),
        )
        self.assertLess(program.scratch, 4e9)

    @pytest.mark.ci
    def test_a_teacher_adds_only_a_chunk_of_its_logits(self):
        def objective(hidden, head, tokens, teacher):
            options = {"teacher": teacher, "beta": 0.5, "temperature": 0.7}
            return jaxdecode.token_loss(lambda s: s.divergence, hidden, head, tokens, **options)[0]

        shapes = ((2**17, 2048), BF16), ((2048, ALIGNED), BF16), ((2**17,), I32)
        operands = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
        teacher = jaxdecode.Teacher(*operands[:2])
        program = compiled.describe(jax.value_and_grad(objective, (0, 1)), *operands, teacher)
        self.assertLess(program.scratch, 6e9)

    @cases([ALIGNED, ODD])
    def test_the_gradient_is_lean_on_the_xla_path_too(self, width):
        def objective(logits, tokens):
            return jaxdecode.logprobs(logits, tokens, temperature=0.7, implementation="xla").sum()

        logits, tokens = operands("rebuild_padding", width, rows=256)
        program = compiled.describe(jax.value_and_grad(objective), logits, tokens)
        self.assertLess(program.scratch, logits.size * 2 / 4)

    def test_generate_waits_for_the_host_once_a_step(self):
        def run(logits, keys, temperature, top_k, top_p, min_p):
            def model(logits, tokens):
                return (logits.at[:, 0].set(tokens.astype(BF16)),) * 2

            settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
            return jaxdecode.generate(keys, model, logits, logits, max_new_tokens=9, **settings)

        self.assertEqual(compiled.describe(run, *operands("sample")).host_reads, 1)

    @cases([(1024, ())], [(512, (0,))])
    def test_wide_beams_under_an_automaton(self, beams, eos_ids):
        def search(logits, automaton):
            model = (lambda state, tokens: (logits, state)), None, logits[::beams]
            options = {"eos_ids": eos_ids, "automaton": automaton, "implementation": "pallas"}
            return jaxdecode.beam_search(*model, num_beams=beams, max_new_tokens=4, **options)

        automaton = jaxdecode.Automaton.from_sequences([[1]], vocab_size=32768, capacity=10**6)
        logits = jax.ShapeDtypeStruct((2 * beams, 32768), BF16)
        program = compiled.describe(search, logits, automaton)
        self.assertLess(program.scratch, logits.size * 2 / 4)
        self.assert_fits_every_gpu(program)

    def test_many_beams_of_few_tokens(self):
        def step(logits, scores):
            return jaxdecode.beam_top_k(logits, scores, 512, implementation="pallas")

        logits = jax.ShapeDtypeStruct((2, 512, 256), BF16)
        program = compiled.describe(step, logits, jax.ShapeDtypeStruct((2, 512), F32))
        self.assertNotEmpty(program.kernels)
        self.assertEqual(program.spills, 0)
        self.assert_fits_every_gpu(program)

    @cases([("sample", 2**19), ("sample", 2**20)], [(n, 2**20 - 1) for n in OVER_VOCABULARY])
    def test_the_widest_rows_fit(self, name, width):
        program = on_one_gpu(name, width, "float32")[0]
        if width <= 2**19:  # Past this, the sampler's summary no longer fits in registers.
            self.assertEqual(program.spills, 0)
        self.assert_fits_every_gpu(program)

    @cases(["float16"], ["bfloat16", "float32"])
    def test_the_widest_rows_with_workers_do_not_spill(self, dtype):
        def step(logits, keys, settings):
            asked = {"report": "filtered", "top_n": 5, "max_kept": 64}
            drawn = jaxdecode.next_token(keys, logits, **settings, **asked)
            return drawn, jaxdecode.sample(keys, logits, **settings)

        args = *operands("sample", 278528, dtype)[:2], row_params((ROWS,))
        self.assertEqual(compiled.describe(step, *args).spills, 0)

    @cases(["beam_top_k"], ["top_k", "next_token"])
    def test_every_limit_at_once_fits(self, name):
        logits, keys, *_ = operands("sample", 2**20, rows=1024)
        op = {
            "beam_top_k": lambda x, _: jaxdecode.beam_top_k(x, jnp.zeros(len(x)), 1024),
            "top_k": lambda x, _: jaxdecode.top_k(x, 1024),
            "next_token": lambda x, keys: jaxdecode.next_token(keys, x, top_p=0.9, top_n=1024),
        }[name]
        self.assert_fits_every_gpu(compiled.describe(op, logits, keys))

    @cases(["rebuild_padding", "min_p_filter"], OPS)
    def test_vmap_adds_no_launch(self, name):
        program = compiled.describe(jax.vmap(OPS[name]), *stacked(operands(name), 3))
        self.assert_lean(name, program)
        self.assertEqual(program.launches, on_one_gpu(name, ALIGNED, "bfloat16")[0].launches)

    @cases(["rebuild_padding", "min_p_filter"], OPS)
    def test_x64(self, name):
        with jax.enable_x64(True):
            self.assert_lean(name, compiled.describe(OPS[name], *operands(name)))

    @cases(["min_p_filter"], OVER_VOCABULARY)
    def test_more_rows_than_a_second_grid_dimension_holds(self, name):
        args = stacked(operands(name, 64, rows=65536), 4)
        program = compiled.describe(jax.vmap(OPS[name]), *args)
        for memory in emulate_row(program, 4 * 65536 - 1, 4 * 65536):
            self.assertGreater(memory.lowest[0], 0.99 * memory.buffers[0].size)

    @cases(
        [("rebuild_padding", ALIGNED), ("min_p_filter", ALIGNED), ("top_k", ALIGNED)],
        [(name, width) for name in OPS for width in (ALIGNED, ODD)],
    )
    def test_more_elements_than_32_bits_address(self, name, width):
        rows = 14136
        self.assertGreater((rows - 1) * width, 2**31)
        program = compiled.describe(OPS[name], *operands(name, width, rows=rows))
        self.assertLen(program.kernels, 1 if name == "rebuild_padding" else 2)
        for memory in emulate_row(program, rows - 1, rows):
            large = [i for i in memory.lowest if memory.buffers[i].size > 2**32]
            self.assertNotEmpty(large)
            for i in large:
                self.assertGreaterEqual(memory.lowest[i], (rows - BEAMS) * width * 2)

    @cases(range(len(compiled.OTHER_GPUS)))
    def test_other_architectures(self, index):
        if jax.__version_info__ >= (0, 12, 1):
            # A process can compile for one architecture only.
            code = f"from tests.kernels.test_compiled import compile_for; compile_for({index})"
            root = Path(__file__).parents[2]
            subprocess.run([sys.executable, "-c", code], cwd=root, check=True)
            return
        mesh, args = compiled.gpu_mesh(compiled.OTHER_GPUS[index]), operands("min_p_filter")
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            lowered = (
                jax.jit(jaxdecode.min_p_filter).trace(*args).lower(lowering_platforms=("cuda",))
            )
            self.assertNotIn("mosaic_gpu", lowered.as_text())
            with self.assertRaisesRegex(ValueError, "JAX 0.12.1 or newer"):
                jax.eval_shape(
                    functools.partial(OPS["min_p_filter"], implementation="pallas"), *args
                )


def compile_for(index):
    gpu = compiled.OTHER_GPUS[index]
    for name in OPS if FULL else ["rebuild_padding", "top_k"]:
        program = compiled.describe(OPS[name], *operands(name), mesh=compiled.gpu_mesh(gpu))
        CompiledTestCase().assert_lean(name, program)
        assert ".target sm_{}{}".format(*gpu.capability) in program.kernels[0]


def over_rows(name, way):
    """A function, its operands with their first axis split over GPUs, and the mesh."""
    axes = {"x": 2, "unused": 2} if way.endswith("2x2") else {"x": 4}
    mesh = compiled.gpu_mesh(explicit=way.startswith("explicit"), **axes)
    fn, args = OPS[name], operands(name)
    if name == "rebuild_padding":  # Its rows depend on one another, so split a batch of calls.
        fn, args = jax.vmap(fn), stacked(args, 4)
    if way.startswith("manual"):
        fn = jax.shard_map(fn, mesh=mesh.abstract_mesh, in_specs=P("x"), out_specs=P("x"))
    return fn, [placed(x, mesh, "x") for x in args], mesh


def over_vocabulary(name):
    mesh = compiled.gpu_mesh(x=4)
    logits, *others = operands(name)
    spec = P(*[None] * (logits.ndim - 1), "x")
    fn = jax.shard_map(
        functools.partial(OPS[name], axis_name="x"),
        mesh=mesh.abstract_mesh,
        in_specs=(spec, *[P()] * len(others)),
        out_specs=spec if name == "min_p_filter" else P(),
    )
    return fn, [placed(logits, mesh, *spec), *(placed(x, mesh) for x in others)], mesh


WAYS = [kind + shape for kind in ("auto", "explicit", "manual") for shape in ("", "2x2")]


class FourGpusTest(CompiledTestCase):
    @cases(
        [("min_p_filter", way) for way in WAYS] + [("rebuild_padding", "auto")],
        [(name, way) for name in OPS for way in WAYS],
    )
    def test_split_rows_need_no_collective(self, name, way):
        fn, args, mesh = over_rows(name, way)
        self.assert_lean(name, compiled.describe(fn, *args, mesh=mesh))

    @cases(OVER_VOCABULARY)
    def test_a_split_vocabulary_stays_where_it_is(self, name):
        fn, args, mesh = over_vocabulary(name)
        program = compiled.describe(fn, *args, mesh=mesh)
        self.assertNotEmpty(program.kernels)
        self.assertLess(max(program.collectives), 0.05 * ROWS * ALIGNED * 4)

    def test_shards_send_no_padding_with_their_masses(self):
        mesh = compiled.gpu_mesh(explicit=True, v=4)
        logits = placed(jax.ShapeDtypeStruct((ROWS, ALIGNED), F32), mesh, None, "v")
        sample = functools.partial(jaxdecode.sample, min_p=0.05)
        program = compiled.describe(sample, jax.random.key(0), logits, mesh=mesh)
        # A word for each group, and one for a count of tokens or their mass.
        self.assertLessEqual(max(program.collectives), ROWS * (ALIGNED // 128 + 2) * 4)


class ExportTest(CompiledTestCase):
    def reload(self, fn, args, mesh):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            exported = jax.export.export(jax.jit(fn), platforms=["cuda"])(*args)
        loaded = jax.export.deserialize(exported.serialize())
        return compiled.describe(loaded.call, *args, mesh=mesh)

    @cases(["rebuild_padding", "min_p_filter"], OPS)
    def test_one_gpu(self, name):
        mesh = compiled.gpu_mesh()
        args = [placed(x, mesh) for x in operands(name)]
        self.assert_lean(name, self.reload(lambda *xs: jax.tree.leaves(OPS[name](*xs)), args, mesh))

    def test_jax_cannot_serialise_a_kernel_on_an_auto_mesh(self):
        with self.assertRaisesRegex(NotImplementedError, "host_callbacks"):
            self.reload(*over_rows("rebuild_padding", "auto"))

    @cases(["explicit", "manual"])
    def test_split_rows(self, way):
        self.assert_lean("min_p_filter", self.reload(*over_rows("min_p_filter", way)))

    @cases(["min_p_filter"], ["sample"])
    def test_split_vocabulary(self, name):
        program = self.reload(*over_vocabulary(name))
        self.assertNotEmpty(program.kernels)
        self.assertLess(max(program.collectives), 0.05 * ROWS * ALIGNED * 4)


class DescribeTest(parameterized.TestCase):
    """The readings themselves, on programs whose answers are known."""

    X = jax.ShapeDtypeStruct((8, 1024), F32)

    def test_launches_and_loops(self):
        def chain(x):
            return lax.optimization_barrier(jnp.sin(x)) + 1

        def loop(x):
            return lax.while_loop(lambda x: x[0, 0] < 9, jnp.exp, x)

        program = compiled.describe(chain, self.X)
        self.assertEqual((program.launches, program.loops), (2, 0))
        self.assertEqual((program.kernels, program.registers, program.spills), ((), None, None))
        program = compiled.describe(loop, self.X)
        self.assertEqual((program.loops, program.host_reads), (1, 1))
        counted = compiled.describe(
            lambda x: lax.fori_loop(0, 99, lambda _, x: jnp.exp(x), x), self.X
        )
        self.assertEqual((counted.loops, counted.host_reads), (1, 0))

    @parameterized.named_parameters(
        ("gather", lambda x: lax.all_gather(x, "x"), 4),
        ("sum", lambda x: lax.psum(x, "x"), 1),
        ("scatter", lambda x: lax.psum_scatter(x, "x", scatter_dimension=1, tiled=True), 1 / 4),
        ("permute", lambda x: lax.ppermute(x, "x", [(i, (i + 1) % 4) for i in range(4)]), 1),
        ("exchange", lambda x: lax.all_to_all(x, "x", 1, 0, tiled=True), 1),
    )
    def test_collective_bytes(self, collective, shards):
        mesh = compiled.gpu_mesh(x=4)
        fn = jax.shard_map(collective, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        program = compiled.describe(fn, placed(self.X, mesh, "x"), mesh=mesh)
        self.assertEqual(program.collectives, (shards * 2 * 1024 * 4,))

    def test_a_kernel_is_reported_every_time(self):
        args = operands("rebuild_padding", 256)
        first, second = (
            compiled.describe(lambda *xs, n=n: jaxdecode.rebuild_padding(*xs) + n, *args)
            for n in (1, 2)
        )
        self.assertLen(second.kernels, 1)
        self.assertEqual(
            (second.registers, second.widest_load), (first.registers, first.widest_load)
        )

    def test_a_second_architecture_is_refused(self):
        compiled.describe(jnp.sin, self.X)
        with self.assertRaisesRegex(RuntimeError, "start another for the NVIDIA A100"):
            compiled.describe(jnp.sin, self.X, mesh=compiled.gpu_mesh(compiled.OTHER_GPUS[0]))

    def test_a_lost_sign_is_noticed(self):
        from pallas_kernels import tiles

        def choose(_, x, out):
            values = tiles.load_lanes(x, 0)
            out[...] = jnp.maximum(jnp.where(values == 9, 5, values), tiles.fill(1))

        x = jax.ShapeDtypeStruct((128,), I32)
        with watching_signedness() as signs:
            [report] = compiled.describe(tiles.launch(choose, x, {"block": 1}), x).kernels
        self.assertEqual(("select_n", False) in signs, "max.u32" in report)
