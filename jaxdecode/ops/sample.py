"""Temperature, top-k, top-p, min-p and the draw, in one call."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, OpChecks
from jaxdecode.core.limits import too_wide
from jaxdecode.core.op import Op, dispatch
from jaxdecode.core.settings import check_sampling, suggests_keywords
from jaxdecode.core.sharding import vocabulary_size
from jaxdecode.ops.shard_summary import on_shards
from jaxdecode.sampling import noise
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import AxisName
from jaxdecode.xla import ops as xla


@suggests_keywords
def sample(
    key: jax.Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = 0,
    top_p: ArrayLike | None = 1.0,
    min_p: ArrayLike | None = 0.0,
    min_p_first: bool = False,
    top_p_first: bool = False,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Draws one token per row from the exactly filtered distribution, without sorting.

    The filters apply in the order of the arguments. Each is a scalar or one value per row, and is
    traced: greedy and sampled requests share a batch, and new values never recompile. The
    exceptions are None or a Python number that turns a setting off, which leaves its code out, a
    Python `temperature=0`, which compiles to an argmax, and a Python `top_k` of up to 256, which
    compiles to a shorter program.

    Args:
      key: One PRNG key, or one per row with shape `[...]`. With one per row, a token depends on
        its own row alone, whatever the batch around it.
      logits: `[..., V]`. -inf bans a token.
      temperature: Divides the logits. 0 keeps the best token alone.
      top_k: Keeps at most this many tokens, the lower id first among ties. 0 or less is off.
      top_p: Keeps a token if the likelier tokens together have less than this probability,
        renormalised over the tokens that the earlier filters kept. 1 is off.
      min_p: Keeps a token if its probability is at least this times the best one's. 0 is off.
      min_p_first: Applies min-p before top-k and top-p, as vLLM does. Static.
      top_p_first: Measures top-p before top-k is applied, and keeps the tokens that pass both, as
        in FlashInfer's "joint" order. Static.
      axis_name: The `jax.shard_map` axis that splits the vocabulary, if one does.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.

    Returns:
      int32 `[...]`. A row gets -1 if it holds NaN or +inf, has no finite logit, or has a traced
      parameter out of range.

    Example:
      >>> import jax, jaxdecode
      >>> logits = [[1.0, 4.0, 2.0], [9.0, 0.0, 1.0]]
      >>> key = jax.random.key(0)
      >>> jaxdecode.sample(key, logits, temperature=[0.0, 0.8], top_p=0.9).tolist()
      [1, 0]
    """
    check = OpChecks("sample")
    logits = check.logits("logits", logits)
    backend = Backend.resolve(check, implementation, logits, axis_name)
    size = vocabulary_size(backend, logits)
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    order = {"min_p_first": min_p_first, "top_p_first": top_p_first}
    settings = check_sampling(check, size, given | order)
    return _sample(check.keys("key", key), logits, settings, backend=backend)


@dispatch
def _sample(
    key: jax.Array, logits: jax.Array, settings: SamplingSettings, *, backend: Backend
) -> jax.Array:
    return sample_rows(logits, row_keys(key, logits.shape[:-1]), settings, backend=backend)


@functools.partial(jax.jit, static_argnums=1)
def row_keys(key: jax.Array, batch: tuple[int, ...]) -> noise.Key:
    """The key's words, and each row's streams if they share it. A kernel reads both as they are."""
    words = jax.random.key_data(key)
    if words.shape[-1] > 2:  # "rbg" keys have four.
        first, second, *rest = jnp.unstack(words, axis=-1)
        words = jnp.stack(noise.threefry((first, second), *rest[:2]), axis=-1)
    if key.shape == batch:
        return noise.Key(words)
    # From 1, since XLA turns a constant that counts from 0 into an iota, which takes a launch.
    numbers = np.arange(1, math.prod(batch) + 1, dtype=np.uint32).reshape(*batch, 1)
    return noise.Key(words, jnp.asarray(numbers * noise.STREAMS))


sample_rows = Op(
    "sample",
    "logits[V] keys[words] settings[]",
    xla=xla.sample,
    kernel="pallas_kernels.sample:sample",
    limit=too_wide,
    differentiable=lambda tokens, *_, **__: tokens,
    sharded=on_shards(xla.sample),
    shares=True,
    native="jaxdecode.native.ops:sample",
)
