"""Tiny models with random weights, each shaped like a family that needs something of attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers
from models import HEAD_SIZE, KV_HEADS, PLAIN_PYTORCH, QUERY_HEADS, VOCABULARY, random_tokens
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

WIDTH, WINDOW = 128, 24
SPREAD = 0.15  # Of the weights: enough that each token depends on which keys it attends to.
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TOKENS | {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": QUERY_HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "max_position_embeddings": 2048,
    "initializer_range": SPREAD,
    "tie_word_embeddings": False,
}
ALTERNATING = DECODER | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = ALTERNATING | {"query_pre_attn_scalar": HEAD_SIZE, "tie_word_embeddings": True, "initializer_range": 0.08}
NO_WINDOW = {"sliding_window": 2048}


@dataclass
class Family:
    architecture: str
    config: dict
    needs: dict[str, dict | Callable] = field(default_factory=dict)
    """For each feature, the settings or the change to Transformers' model that takes it away."""
    dtype: torch.dtype = torch.float16
    options: dict = field(default_factory=dict)
    """For the engine."""

    def save(self, folder):
        model_type = getattr(transformers, self.architecture)
        torch.manual_seed(0)
        model = model_type(model_type.config_class(**self.config))
        for name, parameter in model.named_parameters():
            if name.endswith("sinks"):
                torch.nn.init.normal_(parameter, mean=5, std=2)  # As large as the scores.
            elif name.endswith("mm_input_projection_weight"):
                torch.nn.init.normal_(parameter, std=0.01)  # Small, so that attention decides an image's states.
        model.to(self.dtype).save_pretrained(folder)
        return str(folder)

    def load(self, folder, dtype=torch.float32, without=None):
        change = self.needs[without] if without else {}
        settings = {} if callable(change) else change
        model_type = getattr(transformers, self.architecture)
        model = model_type.from_pretrained(folder, dtype=dtype, **PLAIN_PYTORCH, **settings)
        if callable(change):
            change(model)
        return model

    def batches(self, lengths):
        """A batch of these lengths, then a request that begins as the first did."""
        prompts = [random_tokens(length, seed=length) for length in lengths]
        follower = prompts[0][:-5] + random_tokens(3, seed=0)
        return [[{"prompt_token_ids": prompt} for prompt in batch] for batch in (prompts, [follower])]

    def table(self, model, request, tokens):
        """What the engine's figures are looked up in."""
        return model(**self.inputs(model, request, torch.tensor([tokens]))).logits[0].float().log_softmax(-1)

    def inputs(self, model, request, tokens):
        return {"input_ids": tokens}


def tokenizer_with(words, **special):
    vocabulary = [*words, *special.values()]
    vocabulary += [f"word{index}" for index in range(len(vocabulary), VOCABULARY)]
    backend = Tokenizer(WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token=words[0]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=special)
    tokenizer.add_tokens(words)
    return tokenizer


class Embedder(Family):
    def save(self, folder):
        tokenizer_with(["[PAD]"]).save_pretrained(folder)  # vLLM embeds nothing without one.
        return super().save(folder)

    def table(self, model, request, tokens):
        return model(torch.tensor([tokens])).last_hidden_state[0].float()


class Listener(Family):
    SECONDS, RATE = 3, 16000
    POSITIONS = 50 * SECONDS

    def extractor(self):
        return transformers.WhisperFeatureExtractor(chunk_length=self.SECONDS)

    def save(self, folder):
        tokenizer = tokenizer_with(["<|endoftext|>", "<|startoftranscript|>"])
        tokenizer.save_pretrained(folder)
        self.extractor().save_pretrained(folder)
        return super().save(folder)

    def batches(self, lengths):
        def request(seed):
            loudness = np.random.default_rng(seed).lognormal(-4, 2, self.POSITIONS).repeat(self.RATE // 50)
            sound = (loudness * np.random.default_rng(seed).normal(size=loudness.size)).astype(np.float32)
            prompt = [1, *random_tokens(seed % 30, seed)]
            return {"prompt_token_ids": prompt, "multi_modal_data": {"audio": (sound, self.RATE)}}

        return [[request(length) for length in lengths]]

    def inputs(self, model, request, tokens):
        sound, rate = request["multi_modal_data"]["audio"]
        features = self.extractor()(sound, sampling_rate=rate, return_tensors="pt").input_features
        return {"decoder_input_ids": tokens, "input_features": features.to(model.dtype)}


class Viewer(Family):
    SIDE, IMAGE_TOKENS = 32, 16
    START, END, IMAGE = 5, 6, 7

    def image_processor(self):
        return transformers.Gemma3ImageProcessorPil(size={"height": self.SIDE, "width": self.SIDE})

    def save(self, folder):
        special = {"boi_token": "<start>", "eoi_token": "<end>", "image_token": "<image>"}
        tokenizer = tokenizer_with(["<pad>", *("\n" * count for count in range(1, 5))], **special)
        processor = transformers.Gemma3Processor(self.image_processor(), tokenizer, image_seq_length=self.IMAGE_TOKENS)
        processor.save_pretrained(folder)
        weights = Path(super().save(folder), "model.safetensors")
        # vLLM expects the names in the released checkpoints.
        released = {name.replace("tower.", "tower.vision_model."): value for name, value in load_file(weights).items()}
        # With a logit of 0 it is never generated. Transformers would look for another image.
        released["language_model.model.embed_tokens.weight"][self.IMAGE] = 0
        weights.unlink()  # The tensors are mapped from it.
        save_file(released, weights, {"format": "pt"})
        return str(folder)

    def batches(self, lengths):
        """The requests have two images, one and none. Their text is short, so that the images weigh enough."""

        def request(length, images):
            prompt = [max(token, 10) for token in random_tokens(length, seed=length)]
            for image in range(images):
                prompt[(1 + image) * length // 3] = self.START
            pixels = np.random.default_rng(length).integers(256, size=(images, self.SIDE, self.SIDE, 3), dtype=np.uint8)
            media = {"multi_modal_data": {"image": [Image.fromarray(image) for image in pixels]}} if images else {}
            return {"prompt_token_ids": prompt, **media}

        return [[request(length % 40 + 12, max(2 - index, 0)) for index, length in enumerate(lengths)]]

    def inputs(self, model, request, tokens):
        if "multi_modal_data" not in request:
            return {"input_ids": tokens}
        pixels = self.image_processor()(request["multi_modal_data"]["image"], return_tensors="pt").pixel_values
        return {"input_ids": tokens, "pixel_values": pixels.to(model.dtype), "token_type_ids": tokens == self.IMAGE}


def set_parameters(suffix, value):
    def change(model):
        for name, parameter in model.named_parameters():
            if name.endswith(suffix):
                parameter.data.fill_(value)

    return change


def drop_slopes(model):
    for block in model.transformer.h:
        block.self_attention.beta = 0  # The factor on the ALiBi term.


def drop_spans(model):
    model.register_forward_pre_hook(lambda _, args, inputs: (args, inputs | {"token_type_ids": None}), with_kwargs=True)


def drop_late_audio(model):
    """Leaves as many keys as the decoder's own context holds."""

    def cut(encoder, inputs, output):
        output.last_hidden_state = output.last_hidden_state[:, : model.config.max_target_positions]

    model.model.encoder.register_forward_hook(cut)


WINDOW_AND_SINKS = {"window": NO_WINDOW, "sinks": set_parameters("sinks", -math.inf)}
WITH_PROCESSOR = {"skip_tokenizer_init": False, "mm_encoder_attn_backend": "TORCH_SDPA", "max_num_batched_tokens": 256}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", DECODER),
    "qwen": Family("Qwen3ForCausalLM", DECODER | {"num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 80}),
    "mistral": Family("MistralForCausalLM", DECODER | {"sliding_window": WINDOW}, {"window": NO_WINDOW}),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        GEMMA | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
        {"window": NO_WINDOW, "soft cap": {"attn_logit_softcapping": None}},
        torch.bfloat16,
    ),
    "gemma3": Family(
        "Gemma3ForCausalLM",
        GEMMA | {"num_hidden_layers": 3, "layer_types": 2 * ["sliding_attention"] + ["full_attention"]},
        {"window": NO_WINDOW},
        torch.bfloat16,
    ),
    "gemma3-images": Viewer(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": GEMMA | {"initializer_range": 0.04},
            "vision_config": {
                "hidden_size": 64,
                "intermediate_size": 64,
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
                "image_size": Viewer.SIDE,
                "patch_size": 8,
                "vision_use_head": False,
            },
            "mm_tokens_per_image": Viewer.IMAGE_TOKENS,
            "boi_token_index": Viewer.START,
            "eoi_token_index": Viewer.END,
            "image_token_index": Viewer.IMAGE,
        },
        {"spans": drop_spans},
        torch.bfloat16,
        WITH_PROCESSOR | {"limit_mm_per_prompt": {"image": 2}},
    ),
    "gpt-oss": Family(
        "GptOssForCausalLM",
        # Every token uses every expert, so that rounding cannot change the route.
        ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 4, "initializer_range": 0.08},
        WINDOW_AND_SINKS,
        torch.bfloat16,
    ),
    "granite": Family(
        "GraniteSWAForCausalLM",
        ALTERNATING | {"attention_multiplier": 0.125, "num_key_value_heads": 1},
        WINDOW_AND_SINKS,
    ),
    "llama4": Family(
        "Llama4ForCausalLM",
        DECODER
        | {
            "intermediate_size_mlp": WIDTH,
            "interleave_moe_layer_step": 8,  # No layer has experts.
            "attention_chunk_size": 16,
            "no_rope_layers": [1, 0],
        },
        {"chunks": {"attention_chunk_size": 2048}},
    ),
    "bloom": Family(
        "BloomForCausalLM",
        TOKENS | {"hidden_size": 256, "n_layer": 2, "n_head": 4, "initializer_range": 0.08},
        {"slopes": drop_slopes},
    ),
    "bert": Embedder(
        "BertModel",
        DECODER | {"num_attention_heads": 2, "num_key_value_heads": 2},
        {"sight of later tokens": {"is_decoder": True}},
        options={
            "pooler_config": {"task": "token_embed"},
            "skip_tokenizer_init": False,
            "max_num_batched_tokens": 1024,
        },
    ),
    "whisper": Listener(
        "WhisperForConditionalGeneration",
        TOKENS
        | {f"{part}_layers": 1 for part in ("encoder", "decoder")}
        | {f"{part}_attention_heads": 2 for part in ("encoder", "decoder")}
        | {f"{part}_ffn_dim": WIDTH for part in ("encoder", "decoder")}
        | {"d_model": WIDTH, "init_std": SPREAD, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
        | {"max_source_positions": Listener.POSITIONS, "max_target_positions": 64},
        {"keys past the decoder's context": drop_late_audio},
        options=WITH_PROCESSOR | {"max_model_len": 64},
    ),
    "lfm2": Family(
        "Lfm2ForCausalLM",
        DECODER
        | {"hidden_size": 256, "num_hidden_layers": 3, "initializer_range": 0.08, "tie_word_embeddings": True}
        | {"layer_types": ["full_attention", "conv", "full_attention"], "block_dim": 256, "conv_dim": 256},
        {"attention": set_parameters("self_attn.out_proj.weight", 0)},
    ),
}
