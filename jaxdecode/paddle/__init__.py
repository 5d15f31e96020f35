"""Four operators of Paddle, PaddleNLP and FastDeploy, under their own names and arguments.

Arrays of lengths and offsets may be `[B]` or `[B, 1]`. Where the length of a result depends on the
data, a function follows `jnp.nonzero`: on concrete values it returns the exact length and raises
on bad data, and under `jit` or `vmap` it needs a static `size` and pads to it.
"""

from jaxdecode.core.export import register_types
from jaxdecode.paddle.beams import BeamStep, beam_search
from jaxdecode.paddle.min_p import min_p_sampling
from jaxdecode.paddle.rebuild_padding import rebuild_padding_v2
from jaxdecode.paddle.split_fuse import ImageChunks, get_mm_split_fuse, split_grid

__all__ = ["beam_search", "get_mm_split_fuse", "min_p_sampling", "rebuild_padding_v2", "split_grid"]

register_types([BeamStep, ImageChunks], "jaxdecode.paddle")
