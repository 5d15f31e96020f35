"""The SigLIP vision tower and the connector of an Idefics3 checkpoint such as SmolVLM."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxdecode.demo.models.layers import (
    MAX_LAYERS,
    MAX_SIZE,
    Params,
    Shapes,
    Weights,
    as_matrix,
    as_vector,
    contract,
    linear,
)
from jaxdecode.demo.table import Table

_MAX_TILE_EDGE = 4096  # Pixels. The processor makes no picture larger.
_TOWER = "model.vision_model"
_CONNECTOR = "model.connector.modality_projection.proj.weight"


@dataclasses.dataclass(frozen=True)
class VisionTower:
    """Turns one square tile into rows of the language model's width."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    image_size: int
    patch_size: int
    layer_norm_eps: float
    scale_factor: int  # The side of the square of patches that becomes one token.
    output_size: int

    @classmethod
    def from_table(cls, config: Table, output_size: int) -> "VisionTower":
        table = config.table("vision_config")
        size = functools.partial(table.integer, high=MAX_SIZE)
        tower = cls(
            hidden_size=size("hidden_size", 1152),
            intermediate_size=size("intermediate_size", 3072),
            num_hidden_layers=table.integer("num_hidden_layers", 12, high=MAX_LAYERS),
            num_attention_heads=size("num_attention_heads", 16),
            image_size=table.integer("image_size", 224, high=_MAX_TILE_EDGE),
            patch_size=size("patch_size", 32),
            layer_norm_eps=table.number("layer_norm_eps", 1e-6, low=0),
            scale_factor=config.integer("scale_factor", 2, high=MAX_SIZE),
            output_size=output_size,
        )
        if tower.image_size % (tower.patch_size * tower.scale_factor):
            raise table.error("image_size must be a multiple of patch_size times scale_factor.")
        if tower.hidden_size % tower.num_attention_heads:
            raise table.error("hidden_size must be a multiple of num_attention_heads.")
        return tower

    @property
    def tokens_per_tile(self) -> int:
        return (self.image_size // self.patch_size // self.scale_factor) ** 2

    def weight_shapes(self) -> Shapes:
        width, inner, patch = self.hidden_size, self.intermediate_size, self.patch_size
        layer: Shapes = {f"self_attn.{n}_proj": (width, width) for n in ("q", "k", "v", "out")}
        layer |= {"layer_norm1": (width,), "layer_norm2": (width,)}
        layer |= {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
        modules = {
            "embeddings.patch_embedding": (width, 3, patch, patch),
            "post_layernorm": (width,),
        }
        for i in range(self.num_hidden_layers):
            modules |= {f"encoder.layers.{i}.{name}": shape for name, shape in layer.items()}
        patches = (self.image_size // patch) ** 2
        shapes: Shapes = {
            f"{_TOWER}.embeddings.position_embedding.weight": (patches, width),
            _CONNECTOR: (self.output_size, width * self.scale_factor**2),
        }
        for name, shape in modules.items():
            shapes |= {f"{_TOWER}.{name}.weight": shape, f"{_TOWER}.{name}.bias": shape[:1]}
        return shapes

    def params(self, weights: Weights, dtype: str) -> Params:
        def norm(name: str) -> tuple[jax.Array, jax.Array]:
            scale, bias = (weights[f"{_TOWER}.{name}.{part}"] for part in ("weight", "bias"))
            return as_vector(scale), as_vector(bias)

        def dense(*names: str) -> tuple[jax.Array, jax.Array]:
            parts = [weights[f"{_TOWER}.{name}.weight"] for name in names]
            matrix = as_matrix(*(part.reshape(len(part), -1) for part in parts), dtype=dtype)
            return matrix, as_vector(*(weights[f"{_TOWER}.{name}.bias"] for name in names))

        def layer(prefix: str) -> Params:
            return {
                "attention_norm": norm(f"{prefix}.layer_norm1"),
                "qkv": dense(*(f"{prefix}.self_attn.{n}_proj" for n in "qkv")),
                "out": dense(f"{prefix}.self_attn.out_proj"),
                "mlp_norm": norm(f"{prefix}.layer_norm2"),
                "up": dense(f"{prefix}.mlp.fc1"),
                "down": dense(f"{prefix}.mlp.fc2"),
            }

        return {
            "patches": dense("embeddings.patch_embedding"),
            "positions": as_vector(weights[f"{_TOWER}.embeddings.position_embedding.weight"]),
            "layers": [layer(f"encoder.layers.{i}") for i in range(self.num_hidden_layers)],
            "norm": norm("post_layernorm"),
            "connector": as_matrix(weights[_CONNECTOR], dtype=dtype),
        }

    @jax.jit(static_argnums=0)
    def encode(self, params: Params, tile: jax.Array) -> jax.Array:
        """`[tokens_per_tile, output_size]` for normalised pixels `[image_size, image_size, 3]`."""
        patch, merge = self.patch_size, self.scale_factor
        side = self.image_size // patch
        patches = tile.reshape(side, patch, side, patch, 3).transpose(0, 2, 4, 1, 3)
        x = _affine(patches.reshape(side * side, -1), *params["patches"]) + params["positions"]
        for layer in params["layers"]:
            x = self._layer(layer, x)
        x = self._layer_norm(x, *params["norm"])
        squares = x.reshape(side // merge, merge, side // merge, merge, -1).swapaxes(1, 2)
        return linear(squares.reshape(self.tokens_per_tile, -1), params["connector"])

    def _layer(self, layer: Params, x: jax.Array) -> jax.Array:
        dtype = layer["qkv"][0].dtype
        qkv = _affine(self._layer_norm(x, *layer["attention_norm"]), *layer["qkv"]).astype(dtype)
        q, k, v = qkv.reshape(len(x), 3, self.num_attention_heads, -1).transpose(1, 2, 0, 3)
        weights = jax.nn.softmax(contract("htd,hld->htl", q, k) * q.shape[-1] ** -0.5)
        mixed = contract("htl,hld->htd", weights, v).swapaxes(0, 1)
        x += _affine(mixed.reshape(x.shape), *layer["out"])
        inner = _affine(self._layer_norm(x, *layer["mlp_norm"]), *layer["up"])
        return x + _affine(jax.nn.gelu(inner, approximate=True), *layer["down"])

    def _layer_norm(self, x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        x -= x.mean(-1, keepdims=True)
        variance = jnp.mean(x * x, -1, keepdims=True)
        return x * jax.lax.rsqrt(variance + self.layer_norm_eps) * scale[None] + bias[None]


def _affine(x: jax.Array, matrix: jax.Array, bias: jax.Array) -> jax.Array:
    return linear(x, matrix) + bias[None]
