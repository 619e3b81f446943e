"""Tiny pretrained models with random weights, as folders that `save_pretrained` has written."""

import random
from pathlib import Path

import torch

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "max_position_embeddings": 160}
_GROUPED = _SIZES | {"num_key_value_heads": 2}
_SLIDING = {"sliding_window": 5, "head_dim": 8}

ARCHITECTURES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 32, "n_head": 4, "n_positions": 160},
    "mistral": _GROUPED | _SLIDING,
    "gemma2": _GROUPED | _SLIDING | {"final_logit_softcapping": 2.0},  # every other layer slides
    "gemma3_text": _GROUPED | _SLIDING | {"sliding_window_pattern": 3},  # with a rotary table for each kind
    "qwen3": _GROUPED | {"head_dim": 8},
    "gpt_neox": _SIZES,
    "opt": {"hidden_size": 32, "ffn_dim": 48, "num_attention_heads": 4, "word_embed_proj_dim": 16},
    "bloom": {"hidden_size": 32, "n_head": 4},  # its layers return tuples
    "mixtral": _GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "mamba": {"hidden_size": 32, "state_size": 4},  # it has no keys and values
}
LAYERS = 6
ROWS = 320
"""The size of the head. The tokenizer has fewer tokens."""


def story(words=6000, seed=0):
    generator = random.Random(seed)
    names = ["the cat", "a dog", "my aunt", "the king", "no one", "her ship", "this town", "that bird"]
    verbs = ["saw", "left", "found", "kept", "chased", "forgot", "painted", "sold"]
    sentences = (
        f"{generator.choice(names)} {generator.choice(verbs)} {generator.choice(names)} {generator.randrange(1000)}."
        for _ in range(words // 6)
    )
    return "\n".join(sentences) + "\n"


def write_tokenizer(folder, start_token=False, size=300):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<end>", "<start>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([story(600)], trainer)
    if start_token:
        tokenizer.post_processor = processors.TemplateProcessing(single="<start> $A", special_tokens=[("<start>", 1)])
    tokenizer.save(str(Path(folder) / "tokenizer.json"))


def write_source(folder, architecture="llama", start_token=False, layers=LAYERS, shard=None, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"vocab_size": ROWS, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(
        architecture, num_hidden_layers=layers, **tokens | ARCHITECTURES[architecture] | settings
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():  # the library's start is so small that a layer would hardly matter
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, **({"max_shard_size": shard} if shard else {}))
    write_tokenizer(folder, start_token)
    return Path(folder)


def librarys_model(source):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def with_layers(source, numbers):
    """The library's model with these of its layers, made by renaming its weights and with no code of ours."""
    import copy
    import re

    model = librarys_model(source)
    config = copy.deepcopy(model.config)
    if "layer_types" in vars(config):
        config.layer_types = [config.layer_types[number] for number in numbers]
    config.num_hidden_layers = len(numbers)
    listed = type(model)(config).eval()
    weights = model.state_dict()

    def old_name(name):
        return re.sub(r"\.(layers|h)\.(\d+)\.", lambda found: f".{found[1]}.{numbers[int(found[2])]}.", name, count=1)

    listed.load_state_dict({name: weights[old_name(name)] for name in listed.state_dict()})
    return listed
