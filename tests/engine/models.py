"""A tiny Llama with random weights, and Transformers as the reference."""

import random

import torch

from vllm_paged_prefill_plugin.cli.evaluation.transformers_runner import PLAIN_PYTORCH

VOCABULARY = 256
LAYERS, QUERY_HEADS, KV_HEADS, HEAD_SIZE = 2, 4, 2, 64


def save_tiny_llama(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=LAYERS,
        num_attention_heads=QUERY_HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_SIZE,
        max_position_embeddings=2048,
        initializer_range=0.15,  # Large enough that each token depends on which keys it attends to.
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).to(torch.float16).save_pretrained(folder)
    save_byte_tokenizer(folder)
    return str(folder)


def save_byte_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=alphabet[2]).save_pretrained(folder)


def random_tokens(length, seed):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def greedy_tokens(model, prompts, new_tokens):
    """What Transformers generates in float32, one whole forward pass for each token."""
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **PLAIN_PYTORCH)
    answers = []
    for prompt in prompts:
        tokens = list(prompt)
        for _ in range(new_tokens):
            with torch.no_grad():
                tokens.append(reference(torch.tensor([tokens])).logits[0, -1].argmax().item())
        answers.append(tokens[len(prompt) :])
    return answers
