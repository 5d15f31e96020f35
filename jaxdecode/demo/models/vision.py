"""The SigLIP vision tower and the connector of an Idefics3 checkpoint such as SmolVLM."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp

from jaxdecode.demo.models.layers import (
    Layers,
    Params,
    Shapes,
    Size,
    Weights,
    as_matrix,
    as_vector,
    contract,
    linear,
)
from jaxdecode.demo.table import Table, integers, numbers

_TOWER = "model.vision_model"
_CONNECTOR = "model.connector.modality_projection.proj.weight"


@dataclasses.dataclass(frozen=True)
class VisionTower:
    """Turns one square tile into rows of the language model's width."""

    output_size: int
    scale_factor: int  # The side of the square of patches that becomes one token.
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 16
    image_size: Annotated[int, integers(1, 4096)] = 224  # The processor makes no picture larger.
    patch_size: Size = 32
    layer_norm_eps: Annotated[float, numbers(0)] = 1e-6

    @classmethod
    def from_table(cls, config: Table, output_size: int) -> "VisionTower":
        table, scale = config.table("vision_config"), config.get("scale_factor", Size, 2)
        tower = table.read(cls, output_size=output_size, scale_factor=scale)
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
