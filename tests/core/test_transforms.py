"""Every op under JAX's transformations, against its own plain call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode
from tests.util import FULL, IMPLEMENTATIONS, awkward_logits, make_mesh, wide

ROWS, WIDTH = 4, 300
X = jnp.asarray(awkward_logits(0, ROWS, WIDTH))
N = jnp.array([0, 1, 2, 3])  # A parameter that differs by row.


def row_key(n):
    return jax.random.fold_in(jax.random.key(0), n)


def sampling(n):
    return {"top_k": n * 95, "top_p": 0.9}


def edits(n):
    history = {"output_tokens": np.int32([WIDTH - 1, 0]), "presence": n / 2}
    return {"bitmask": jnp.full(10, -1 - 2 * n), "bias_ids": n[None], "bias": 5.0, **history}


# Each op as a function of one row and its parameter.
OPS = {
    "min_p_filter": lambda x, n, **kw: jaxdecode.min_p_filter(jnp.exp(x), n / 4, **kw),
    "top_k": lambda x, n, **kw: jaxdecode.top_k(x, 3, **kw),
    "beam_top_k": lambda x, n, **kw: jaxdecode.beam_top_k(
        x.reshape(2, -1), jnp.stack([n, -n]) / 2, 3, **kw
    ),
    "rebuild_padding": lambda x, n, **kw: jaxdecode.rebuild_padding(
        x.reshape(6, -1), jnp.stack([n, 3 - n]), **kw
    ),
    "remove_padding": lambda x, n, **kw: jaxdecode.remove_padding(
        x.reshape(2, 3, -1), jnp.stack([n, 3 - n]), **kw
    ),
    "restore_padding": lambda x, n, **kw: jaxdecode.restore_padding(
        x.reshape(6, -1), jnp.stack([n, 3 - n]), max_len=3, **kw
    ),
    "sample": lambda x, n, **kw: jaxdecode.sample(row_key(n), x, **sampling(n), **kw),
    "next_token": lambda x, n, **kw: jaxdecode.next_token(
        row_key(n), x, **edits(n), **sampling(n), top_n=2, max_kept=4, **kw
    ),
    "entropy": lambda x, n, **kw: jaxdecode.entropy(x, kept=jnp.stack([n, 2 * n]) - 1, **kw),
    "top_logprobs": lambda x, n, **kw: jaxdecode.top_logprobs(x, 2, **sampling(n), **kw),
    "verify_draft": lambda x, n, **kw: jaxdecode.verify_draft(
        row_key(n), x.reshape(2, -1), n[None], **sampling(n), **kw
    ),
}
# All kernels go through one mechanism, so the interpreter takes the others only in a full run.
each_op = parameterized.named_parameters(
    [
        (f"{name}_{implementation}", name, implementation)
        for name in OPS
        for implementation in IMPLEMENTATIONS
        if FULL or implementation != "interpret" or name == "min_p_filter"
    ]
)


def assert_same(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(wide(a), wide(b), rtol=1e-5, atol=1e-6)
        assert a.dtype == b.dtype, (a.dtype, b.dtype)


def bound(name, implementation):
    """The op, and its results from one plain call for each row."""

    def op(x, n):
        return OPS[name](x, n, implementation=implementation)

    return op, jax.tree.map(lambda *rows: np.stack(rows), *map(op, X, N))


class TransformsTest(parameterized.TestCase):
    @each_op
    @pytest.mark.full("xla")
    @pytest.mark.ci("next_token_xla", "beam_top_k_xla", "interpret")
    @pytest.mark.quick("sample_native", "next_token_native", "entropy_native")
    def test_nested_vmap_and_loops(self, name, implementation):
        op, expected = bound(name, implementation)

        def in_loop(x, n):
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(op, x, n))
            return lax.while_loop(lambda s: s[0] <= n, lambda s: (s[0] + 2, op(x, n)), (0, blank))[
                1
            ]

        every_pair = jax.vmap(jax.vmap(in_loop, (None, 0)), (1, None))
        _, got = lax.scan(lambda _, x: (None, every_pair(x, N)), None, X.T[None])
        assert_same(jax.tree.map(lambda y: y[0, N, N], got), expected)

    @each_op
    @pytest.mark.full("xla")
    @pytest.mark.ci("next_token_xla", "beam_top_k_xla")
    @pytest.mark.usual("entropy_xla")
    @pytest.mark.quick("sample_native", "next_token_native", "entropy_native")
    @pytest.mark.quick("interpret")
    def test_rows_on_a_mesh(self, name, implementation):
        op, expected = bound(name, implementation)
        for kind in ("shard_map", "explicit", "auto"):
            axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
            mesh = make_mesh(
                (2, 2), ("rows", "unused"), (axis_type,) * 2, implementation=implementation
            )
            function = jax.vmap(op)
            if kind == "shard_map":
                function = jax.shard_map(function, in_specs=P("rows"), out_specs=P("rows"))
            with jax.set_mesh(mesh):
                got = jax.jit(function)(*jax.device_put((X, N), NamedSharding(mesh, P("rows"))))
            assert_same(got, expected)

    @pytest.mark.kernel
    @pytest.mark.ci
    def test_vmap_splits_what_the_interpreter_gives_another_op(self):
        op = functools.partial(OPS["top_logprobs"], implementation="interpret")
        with jax.set_mesh(make_mesh((4,), ("rows",), (AxisType.Explicit,))):
            got = jax.eval_shape(jax.vmap(op), *jax.device_put((X, N), P("rows")))
        self.assertEqual([y.sharding.spec for y in got], [P("rows", None)] * 2)

    @each_op
    @pytest.mark.full("xla")
    @pytest.mark.ci("interpret")
    @pytest.mark.quick("sample_native", "next_token_native", "entropy_native")
    def test_x64(self, name, implementation):
        op, expected = bound(name, implementation)
        with jax.enable_x64(True):
            got = jax.vmap(op)(X, N)
        assert_same(got, expected)

    def test_explicit_rows_without_a_mesh_context(self):
        x = jax.device_put(X, NamedSharding(make_mesh((4,), ("rows",)), P("rows")))
        key = jax.random.key(1)
        got = jaxdecode.sample(key, x, top_k=N)
        self.assertEqual(got.sharding.spec, P("rows"))
        assert_same(got, jaxdecode.sample(key, X, top_k=N))

    def test_second_derivatives_under_vmap(self):
        def score(x):
            return jaxdecode.beam_top_k(x[None], [0.0], 1).scores[0]

        x = X[:2, :4]
        expected = jax.vmap(jax.hessian(lambda x: jax.nn.log_softmax(x).max()))(x.at[1].add(N / 9))
        assert_same(jax.vmap(jax.hessian(score))(x.at[1].add(N / 9)), expected)

    def test_more_rows_than_a_grid_dimension_holds(self):
        x = np.random.default_rng(0).random((4, 65536, 64), np.float32)
        got = jax.vmap(lambda x: jaxdecode.top_k(x, 1).indices)(x)
        np.testing.assert_array_equal(got[..., 0], x.argmax(-1))

    @pytest.mark.ci
    def test_empty_batches(self):
        for name in ("min_p_filter", "top_k", "beam_top_k", "sample", "next_token", "entropy"):
            for part in jax.tree.leaves(jax.vmap(OPS[name])(X[:0], N[:0])):
                self.assertLen(part, 0)

    def test_numpy_inputs(self):
        strided = np.asarray(X, np.float64)[::-1, ::2]
        assert_same(jaxdecode.top_k(strided, np.int64(3)), jaxdecode.top_k(X[::-1, ::2], 3))
        self.assertEqual(jaxdecode.top_k(np.arange(5), 1).values.tolist(), [4.0])

    def test_new_parameter_values_do_not_recompile(self):
        """Python values compile once more when they change in kind, as to off. Arrays never."""
        key = jax.random.key(0)
        off = {"temperature": np.float32(0), "top_k": np.int32(0), "top_p": np.float32(1)}
        for k in (3, np.int32(3)):  # A small Python k has a shorter program of its own.
            jaxdecode.sample(key, X, temperature=0.5, top_k=k, top_p=0.9)
        with jax.no_tracing(), jax.transfer_guard("disallow"):
            best = jaxdecode.sample(key, X, temperature=2, top_k=7, top_p=0)
            greedy = jaxdecode.sample(key, X, **off)
        np.testing.assert_array_equal([best, greedy], [X.argmax(-1)] * 2)

    def test_a_number_is_judged_by_its_type_whatever_came_before(self):
        """Python's 3, 3.0 and True are equal as keys of a cache."""
        key = jax.random.key(0)
        for good, bad in ((3, 3.0), (1, True)):
            jaxdecode.sample(key, X, temperature=0.5, top_k=good, top_p=0.9)
            with self.assertRaisesRegex(TypeError, "sample: top_k must be of an integer dtype"):
                jaxdecode.sample(key, X, temperature=0.5, top_k=bad, top_p=0.9)

    def test_a_setting_in_numpy_may_change_once_the_call_has_returned(self):
        """A CPU reads an aligned array in place, and only once the logits are ready."""
        room = np.zeros(ROWS + 16, np.float32)
        temperature = room[-room.ctypes.data % 64 // 4 :][:ROWS]
        late = jax.jit(lambda x, square: x + 0 * (square @ square).max())
        temperature[:], square = 3, jnp.ones((500, 500))
        expected = np.array(jaxdecode.filter_logits(late(X, square), temperature=temperature))
        found = jaxdecode.filter_logits(late(X, square), temperature=temperature)
        temperature[:] = 1
        np.testing.assert_array_equal(found, expected)

    def test_beam_top_k_exports_with_a_symbolic_batch(self):
        def best(x):
            return jaxdecode.beam_top_k(x, x[..., 0], 3)

        for width in (8, 100):
            x = np.random.default_rng(0).standard_normal((5, 2, width), np.float32)
            rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, 2, {width}"), x.dtype)
            found = jax.export.export(jax.jit(best))(rows).call(x)
            scores = (x[..., :1] + x - np.log(np.exp(x).sum(-1, keepdims=True))).reshape(5, -1)
            expected = np.argsort(-scores)[:, :3]
            np.testing.assert_array_equal(found.parents * width + found.tokens, expected)

    def test_host_values_pass_a_transfer_guard(self):
        key, x, ids = jax.random.key(0), np.asarray(X), np.arange(len(X))
        calls = (
            lambda: jaxdecode.next_token(key, x, top_p=0.9, bias_ids=[1], bias=2.0, max_kept=2),
            lambda: jaxdecode.next_token(key, x, rules=[jaxdecode.rules.TopNSigma(1.0)]),
            lambda: jaxdecode.logprobs(x, ids, temperature=0.5),
            lambda: jaxdecode.entropy(x),
            lambda: jaxdecode.apply_token_mask(x, [5]),
            lambda: jaxdecode.apply_penalties(x, [1], [], repetition=2),
        )
        for call in calls:
            with jax.transfer_guard("disallow"):
                guarded = call()
            assert_same(guarded, call())


if __name__ == "__main__":
    absltest.main()
