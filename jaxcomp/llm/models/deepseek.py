"""DeepSeek-V3: latent attention, a shared expert, and a router that first chooses groups."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxcomp.llm.models.architecture import Architecture, Names
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.dense import Params, Shapes, lookup
from jaxcomp.llm.models.experts import Experts, Router, Routing
from jaxcomp.llm.models.latent_attention import LatentAttention
from jaxcomp.llm.models.llama import pre_norm_block
from jaxcomp.llm.models.mlp import GatedMLP

_BALANCE = "mlp.gate.e_score_correction_bias"


@dataclasses.dataclass(frozen=True)
class _GroupedRouter(Router):
    """Chooses within the `kept` of the `groups` whose best two experts score highest.

    A stored bias, which balances the load, counts in the choice but not in the gates.
    """

    groups: int = 1
    kept: int = 1
    scale: float = 1

    def __call__(self, params: Params, x: jax.Array) -> Routing:
        scores = jax.nn.sigmoid(self.logits(params, x))
        grouped = (scores + lookup(params, _BALANCE)).reshape(*x.shape[:-1], self.groups, -1)
        _, best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), self.kept)
        is_kept = (best[..., None, :] == jnp.arange(self.groups)[:, None]).any(-1, keepdims=True)
        allowed = jnp.where(is_kept, grouped, -jnp.inf).reshape(scores.shape)
        _, chosen = jax.lax.top_k(allowed, self.active)
        gates = jnp.take_along_axis(scores, chosen, -1)
        if self.normalizes:
            gates /= gates.sum(-1, keepdims=True) + 1e-20
        return chosen, gates * self.scale

    def vectors(self) -> Shapes:
        return {_BALANCE: (self.layer.outputs,)}


def _experts(config: Config) -> Experts:
    count, width = config.experts("n_routed_experts"), config.count("moe_intermediate_size")
    groups, kept = config.count("n_group"), config.count("topk_group")
    if count % groups or count < 2 * groups or kept > groups:
        raise ValueError(
            f"n_group and topk_group cannot keep {kept} of {groups} equal groups of two or more "
            f"among {count} experts."
        )
    router = dataclasses.replace(
        _GroupedRouter.read(config, "mlp.gate", count, normalizes=config.flag("norm_topk_prob")),
        groups=groups,
        kept=kept,
        scale=config.number("routed_scaling_factor"),
    )
    shared = GatedMLP.read(config, "mlp.shared_experts", width * config.count("n_shared_experts"))
    experts = Experts.of(router, GatedMLP.read(config, "mlp.experts", width))
    return dataclasses.replace(experts, shared=shared)


def _block(config: Config, index: int) -> Block:
    is_dense = index < config.whole("first_k_dense_replace")
    mlp = GatedMLP.read(config) if is_dense else _experts(config)
    return pre_norm_block(config, LatentAttention.read(config), mlp)


DEEPSEEK_V3 = Architecture(
    model_type="deepseek_v3",
    defaults={
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_local_experts": None,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    block=_block,
    names=Names(exact=(_BALANCE,)),
    only={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
)
