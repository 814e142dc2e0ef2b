"""Builds megatron-core's GPTModel from argument lists, on a CPU, and holds it against the transformers model.

    python megatron_model.py MEGATRON_FOLDER < cases.json

A case is that of megatron_parser.py, with the "folder" of a config.json. Both models get the same random weights.
Each case gets one JSON line: {"difference": the largest between their logits}.
"""

import contextlib
import types

import torch
from megatron_parser import answer_each_case, resolve
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = 64


def transformers_model(folder):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)  # Biases and norms too, which start at 0 and 1.
    return model.eval()


def megatron_model(args):
    from megatron.core import tensor_parallel
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.training import arguments

    torch.cuda.current_device = lambda: "cpu"
    RotaryEmbedding.forward = lambda self, length, **_: self.get_emb(length)  # Its cache is keyed by a GPU.
    tensor_parallel.get_cuda_rng_tracker = lambda: types.SimpleNamespace(fork=contextlib.nullcontext)
    config = arguments.core_transformer_config_from_args(args)
    spec = gpt_layer_specs.get_gpt_layer_local_spec(qk_layernorm=args.qk_layernorm, normalization=args.normalization)
    return GPTModel(
        config,
        spec,
        args.padded_vocab_size,
        args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
    ).eval()


def in_megatrons_layout(model):
    weights = {
        "embedding.word_embeddings.weight": model.model.embed_tokens.weight,
        "decoder.final_layernorm.weight": model.model.norm.weight,
    }
    if not model.config.tie_word_embeddings:
        weights["output_layer.weight"] = model.lm_head.weight
    for index, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        parts = {
            "input_layernorm.weight": layer.input_layernorm.weight,
            "pre_mlp_layernorm.weight": layer.post_attention_layernorm.weight,
            "self_attention.linear_proj.weight": attention.o_proj.weight,
            "mlp.linear_fc1.weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            "mlp.linear_fc2.weight": mlp.down_proj.weight,
        }
        # Megatron stores each group's queries, key and value together.
        for kind, _ in attention.q_proj.named_parameters():
            qkv = [getattr(linear, kind) for linear in (attention.q_proj, attention.k_proj, attention.v_proj)]
            grouped = [part.unflatten(0, (model.config.num_key_value_heads, -1)) for part in qkv]
            parts[f"self_attention.linear_qkv.{kind}"] = torch.cat(grouped, dim=1).flatten(0, 1)
        if hasattr(attention, "q_norm"):
            parts["self_attention.q_layernorm.weight"] = attention.q_norm.weight
            parts["self_attention.k_layernorm.weight"] = attention.k_norm.weight
        weights |= {f"decoder.layers.{index}.{name}": weight for name, weight in parts.items()}
    return weights


@torch.no_grad()
def difference(case):
    theirs = transformers_model(case["folder"])
    ours = megatron_model(types.SimpleNamespace(**resolve(case)))
    weights = in_megatrons_layout(theirs)
    assert weights.keys() == dict(ours.named_parameters()).keys()
    for name, weight in ours.named_parameters():
        weight.copy_(weights[name])
    tokens, positions = torch.randint(theirs.config.vocab_size, (1, TOKENS)), torch.arange(TOKENS)[None]
    future = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1)
    return (ours(tokens, positions, future) - theirs(tokens).logits).abs().max().item()


if __name__ == "__main__":
    torch.manual_seed(0)
    answer_each_case(lambda case: {"difference": difference(case)})
