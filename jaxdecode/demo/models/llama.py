"""A Llama, with Qwen's additions, that runs the packed tokens of many requests in one step."""

import dataclasses
from typing import Annotated, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.demo.models import attention, rope
from jaxdecode.demo.models.layers import (
    Layers,
    Params,
    Shapes,
    Size,
    Weights,
    as_matrix,
    as_vector,
    linear,
)
from jaxdecode.demo.table import Count, Flag, Table, numbers

Cache: TypeAlias = list[attention.LayerCache]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Llama:
    """A Llama's sizes, under their names in `config.json`. The weights are passed in."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Count = 2048
    rms_norm_eps: Annotated[float, numbers(0)] = 1e-6
    rope_theta: Annotated[float, numbers(1)] = 1e4
    tie_word_embeddings: Flag = False
    rope_scaling: rope.Llama3Scaling | None = None
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3: an RMS norm on each head of the queries and keys.

    @classmethod
    def from_table(cls, table: Table) -> "Llama":
        """Reads the sizes, with transformers' defaults for those that are left out."""
        width, heads = table.get("hidden_size", Size), table.get("num_attention_heads", Size)
        llama = table.read(cls, num_key_value_heads=heads, head_dim=max(width // heads, 1))
        if heads % llama.num_key_value_heads:
            raise table.wrong("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
        if llama.head_dim % 2:
            raise table.error(
                f"head_dim, by default hidden_size / num_attention_heads, must be even; "
                f"got {llama.head_dim}."
            )
        return llama

    def weight_shapes(self) -> Shapes:
        width, inner = self.hidden_size, self.intermediate_size
        q_width = self.num_attention_heads * self.head_dim
        kv_width = self.num_key_value_heads * self.head_dim
        layer = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (q_width, width),
            "self_attn.k_proj": (kv_width, width),
            "self_attn.v_proj": (kv_width, width),
            "self_attn.o_proj": (width, q_width),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        if self.qk_norm:
            layer |= {f"self_attn.{name}_norm": (self.head_dim,) for name in "qk"}
        layer = {f"{name}.weight": shape for name, shape in layer.items()}
        if self.qkv_bias:
            widths = zip("qkv", (q_width, kv_width, kv_width), strict=True)
            layer |= {f"self_attn.{name}_proj.bias": (size,) for name, size in widths}
        table = (self.vocab_size, width)
        shapes: Shapes = {EMBEDDING: table, "model.norm.weight": (width,)}
        if not self.tie_word_embeddings:
            shapes[HEAD] = table
        for i in range(self.num_hidden_layers):
            shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
        return shapes

    def random_weights(self) -> Weights:
        """Seeded weights, scaled so that activations stay near 1."""
        rng = np.random.default_rng(0)
        return {
            name: rng.standard_normal(shape, np.float32) * shape[1] ** -0.5
            if len(shape) == 2
            else np.ones(shape, np.float32)
            for name, shape in self.weight_shapes().items()
        }

    def params(self, weights: Weights, dtype: str) -> Params:
        """Moves the weights to the device, joining the matrices that share an input."""

        def layer(prefix: str) -> Params:
            def matrix(*names: str) -> jax.Array:
                return as_matrix(
                    *(weights[f"{prefix}.{n}_proj.weight"] for n in names), dtype=dtype
                )

            def vector(*names: str) -> jax.Array:
                return as_vector(*(weights[f"{prefix}.{name}"] for name in names))

            params = {
                "attention_norm": vector("input_layernorm.weight"),
                "qkv": matrix("self_attn.q", "self_attn.k", "self_attn.v"),
                "out": matrix("self_attn.o"),
                "mlp_norm": vector("post_attention_layernorm.weight"),
                "gate_up": matrix("mlp.gate", "mlp.up"),
                "down": matrix("mlp.down"),
            }
            if self.qkv_bias:
                params["qkv_bias"] = vector(*(f"self_attn.{n}_proj.bias" for n in "qkv"))
            if self.qk_norm:
                params |= {f"{n}_norm": vector(f"self_attn.{n}_norm.weight") for n in "qk"}
            return params

        embedding = as_matrix(weights[EMBEDDING], dtype=dtype)
        head = as_matrix(weights[HEAD], dtype=dtype) if HEAD in weights else embedding
        return {
            "embedding": embedding,
            # A list, not a stack to scan over: XLA would copy each layer's slice on every step.
            "layers": [layer(f"model.layers.{i}") for i in range(self.num_hidden_layers)],
            "norm": as_vector(weights["model.norm.weight"]),
            "head": head,
        }

    def new_cache(self, slots: int, max_len: int, dtype: str) -> Cache:
        shape = (slots, self.num_key_value_heads, max_len, self.head_dim)
        return [
            attention.LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
            for _ in range(self.num_hidden_layers)
        ]

    def embed(self, params: Params, tokens: jax.Array) -> jax.Array:
        return params["embedding"][tokens].astype(jnp.float32)

    def forward(
        self, params: Params, cache: Cache, x: jax.Array, layout: attention.Layout
    ) -> tuple[jax.Array, Cache]:
        """Runs the embeddings `x[T, D]` through the layers, and adds them to the cache."""
        rotation = rope.rotation(
            layout.positions, self.head_dim, self.rope_theta, self.rope_scaling
        )
        new_cache = []
        for layer, layer_cache in zip(params["layers"], cache, strict=True):
            x, layer_cache = self._layer(layer, layer_cache, x, layout, rotation)
            new_cache.append(layer_cache)
        return x, new_cache

    def logits(self, params: Params, hidden: jax.Array) -> jax.Array:
        return linear(self.last_norm(params, hidden), params["head"])

    def last_norm(self, params: Params, hidden: jax.Array) -> jax.Array:
        return self._rms_norm(hidden, params["norm"])

    @jax.jit(static_argnums=0)  # So that one trace serves all the layers.
    def _layer(
        self,
        layer: Params,
        cache: attention.LayerCache,
        x: jax.Array,
        layout: attention.Layout,
        rotation: rope.Rotation,
    ) -> tuple[jax.Array, attention.LayerCache]:
        rows, heads, kv_heads = len(x), self.num_attention_heads, self.num_key_value_heads
        qkv = linear(self._rms_norm(x, layer["attention_norm"]), layer["qkv"])
        if self.qkv_bias:
            qkv += layer["qkv_bias"][None]
        qk, values = jnp.split(qkv.reshape(rows, -1, self.head_dim), [heads + kv_heads], axis=1)
        if self.qk_norm:
            qk = self._rms_norm(
                qk, jnp.stack([layer["q_norm"]] * heads + [layer["k_norm"]] * kv_heads)
            )
        queries, keys = jnp.split(rope.rotate(qk, *rotation), [heads], axis=1)
        cache = attention.write(cache, layout, keys, values)
        mixed = attention.attend(cache, layout, queries.reshape(rows, kv_heads, -1, self.head_dim))
        x += linear(mixed.reshape(rows, -1), layer["out"])

        gate, up = jnp.split(linear(self._rms_norm(x, layer["mlp_norm"]), layer["gate_up"]), 2, 1)
        return x + linear(jax.nn.silu(gate) * up, layer["down"]), cache

    def _rms_norm(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        mean_square = jnp.mean(x * x, -1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.rms_norm_eps) * scale[None]
