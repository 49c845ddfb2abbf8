"""Factories for small, randomly initialized encoders of each supported architecture."""

import torch
from transformers import AutoConfig, AutoModel, BertTokenizer

MODEL_TYPES = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"]
SPECIAL_TOKENS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]


def build_tiny_encoder(model_type, seed=0, vocabulary_size=12):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        model_type,
        vocab_size=vocabulary_size,
        initializer_range=0.3,
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        max_position_embeddings=14,
        **{"hidden_dim" if model_type == "distilbert" else "intermediate_size": 8},
    )
    network = AutoModel.from_config(config)
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return network


def save_tiny_encoder(model_type, directory, seed=0, words=("garden", "tea")):
    """Save an encoder whose vocabulary is only `SPECIAL_TOKENS` and `words`, and return `directory` as a string."""
    tokenizer = BertTokenizer(
        vocab={token: token_id for token_id, token in enumerate([*SPECIAL_TOKENS, *words])}, model_max_length=14
    )
    build_tiny_encoder(model_type, seed, len(tokenizer)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)
