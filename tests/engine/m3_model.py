"""A tiny MiniMax-M3 with random weights: one dense layer, and two in which a token attends to two blocks."""

import json
from pathlib import Path

import torch
from families import TOKENS, Family
from safetensors.torch import load_file, save_file
from transformers import MiniMaxM3VLConfig

from vllm_paged_prefill_plugin import M3_ARCHITECTURE


class MiniMaxM3(Family):
    """Transformers runs it on the GPU, since a CPU takes a minute over its many heads in bfloat16."""

    def save(self, folder):
        """Returns vLLM's copy, which has the published names of the model and its weights."""
        original = Path(super().save(folder / "transformers"))
        config = json.loads((original / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"architectures": [M3_ARCHITECTURE]}))
        weights = {}
        for name, weight in load_file(original / "model.safetensors").items():
            if "gate_up_proj" in name:
                for part, half in zip(("gate_proj", "up_proj"), weight.chunk(2), strict=True):
                    weights[name.replace("gate_up_proj", part)] = half.clone()
            else:
                weights[name.replace("indexer.", "index_")] = weight
        save_file(weights, folder / "model.safetensors")
        return str(folder)

    def save_multimodal_config(self, folder):
        """The form in which the model is published: this one inside another."""
        vision = {"hidden_size": 160, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
        architectures = ["MiniMaxM3SparseForConditionalGeneration"]
        config = MiniMaxM3VLConfig(text_config=self.config, vision_config=vision, architectures=architectures)
        config.save_pretrained(folder)
        return str(folder)

    def load(self, folder, **variant):
        return super().load(Path(folder, "transformers"), **variant).cuda()

    def inputs(self, model, request, tokens):
        return {"input_ids": tokens.cuda()}

    def table(self, model, request, tokens):
        return super().table(model, request, tokens).cpu()


M3 = MiniMaxM3(
    "MiniMaxM3VLForCausalLM",
    TOKENS
    | {
        "hidden_size": 256,
        "dense_intermediate_size": 256,
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
        "mlp_layer_types": ["dense"] * 3,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "index_n_heads": 4,
        "index_topk_blocks": 2,
        "max_position_embeddings": 2048,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
        "initializer_range": 0.05,
    },
    {"selection of blocks": {"index_topk_blocks": 16}},
    torch.bfloat16,
    # Steps are long enough for the kernels that invert the picks.
    {"block_size": 128, "max_model_len": 2048, "max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 2**26},
)
