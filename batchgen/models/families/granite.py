"""Granite: Llama, with a constant factor on its embeddings, scores, updates and logits."""

from batchgen.attention.backend import Rule
from batchgen.models.families import common, llama
from batchgen.models.families.common import Config, Description, Unsupported

_SHARED_MLP = "layers.{}.shared_mlp."


def granite(config: Config) -> Description:
    biases = common.attention_biases(config) | ({"mlp"} if config.mlp_bias else set())
    return _like_granite(config) | dict(biases=biases)


def granitemoehybrid(config: Config) -> Description:
    """Granite 4's dense models, all of whose layers are attention."""
    common.refuse(config, "num_local_experts")
    if set(config.layer_types) - {"attention", "full_attention"}:
        raise Unsupported("state-space (Mamba) layers are not supported")
    changes: Description = {"intermediate_size": config.shared_intermediate_size}
    if config.position_embedding_type != "rope":
        changes["rope"] = None
    names = llama.NAMES._replace(
        mlp_in=(_SHARED_MLP + "input_linear",), mlp_out=_SHARED_MLP + "output_linear"
    )
    biases = common.attention_biases(config)
    return _like_granite(config, **changes) | dict(names=names, biases=biases)


def _like_granite(config: Config, **layer_changes: object) -> Description:
    """Granite adds `update * m` to its residual. We hold `residual / m`, and add `update` as it is.

    Only RMS norms read the residual, and they give the same for both once eps is divided by m ** 2.
    """
    multiplier = config.residual_multiplier
    if multiplier <= 0:
        raise Unsupported("a residual_multiplier that is not positive is not supported")
    plain = llama.like_llama(
        config,
        [None] * config.num_hidden_layers,
        norm_eps=config.rms_norm_eps / multiplier**2,
        embedding_scale=config.embedding_multiplier,
        residual_divisor=multiplier,
        logit_divisor=config.logits_scaling,
    )
    return llama.with_layers(plain, rule=Rule(config.attention_multiplier), **layer_changes)
