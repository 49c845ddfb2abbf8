"""A frozen causal language model with LoRA adapters. It is pickled as its specification and its LoRA weights."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn

from bench.errors import BenchError, require_extra
from bench.nn.pretrained.encoder import guard_model_loading

TINY_WIDTH = 64


@dataclass(frozen=True)
class LoRAModelSpec:
    """The arguments that are required to reconstruct a `LoRAModel`."""

    model_name: str | None
    """The name or directory of the base model, or None for the tiny untrained model used with synthetic data."""
    vocabulary_size: int
    dtype: torch.dtype
    rank: int
    dropout: float


class LoRAModel(nn.Module):
    """Holds the PEFT model as `model`. Unpickling reloads the base model, whose weights are not stored."""

    def __init__(self, spec: LoRAModelSpec, gradient_checkpointing: bool = False) -> None:
        super().__init__()
        peft, self.spec = import_peft(), spec
        language_model = load_base_model(spec.model_name, spec.vocabulary_size, spec.dtype)
        if gradient_checkpointing and language_model.supports_gradient_checkpointing:
            language_model.gradient_checkpointing_enable({"use_reentrant": False})
        lora_config = peft.LoraConfig(
            r=spec.rank, lora_alpha=2 * spec.rank, lora_dropout=spec.dropout, target_modules="all-linear"
        )
        self.model = peft.get_peft_model(language_model, lora_config)
        self.eval()

    def __getstate__(self) -> dict[str, Any]:
        lora_weights = {name: weight.detach() for name, weight in self.named_parameters() if "lora_" in name}
        return {"spec": self.spec, "lora": lora_weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        LoRAModel.__init__(self, state["spec"])
        if _get_shapes(state["lora"]) != _get_shapes(self.__getstate__()["lora"]):
            raise BenchError(
                f"base_model={self.spec.model_name} is no longer the model that this run fine-tuned: the shapes of "
                "the LoRA weights differ. Restore the original model, or run again."
            )
        self.load_state_dict(state["lora"], strict=False)


def load_base_model(model_name: str | None, vocabulary_size: int, dtype: torch.dtype) -> Any:
    """Return the pretrained model `model_name`, or a tiny untrained model if `model_name` is None."""
    return (
        _build_tiny_model(vocabulary_size)
        if model_name is None
        else _load_pretrained_model(model_name, vocabulary_size, dtype)
    )


def get_base_dtype(model_name: str | None, device: str) -> torch.dtype:
    """Return bfloat16 for a pretrained model on a GPU that supports it natively, and float32 otherwise."""
    use_bfloat16 = model_name and device.startswith("cuda") and torch.cuda.is_bf16_supported(False)
    return torch.bfloat16 if use_bfloat16 else torch.float32


def import_peft() -> ModuleType:
    with require_extra("llm"):
        import peft
    return peft


def _get_shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def _load_pretrained_model(model_name: str, vocabulary_size: int, dtype: torch.dtype) -> Any:
    """Return the causal language model `model_name`. Raise `BenchError` if it is masked or incomplete."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM

    with guard_model_loading(model_name):
        model, loading_info = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype, output_loading_info=True)
    if type(model.config) in MODEL_FOR_MASKED_LM_MAPPING:
        # transformers loads it without an error, but each position would attend to the tokens that it must predict.
        reason = "it is a masked language model, not a causal one"
    elif loading_info["missing_keys"]:
        reason = f"it has no weights for {min(loading_info['missing_keys'])}"
    elif model.get_input_embeddings().num_embeddings < vocabulary_size:
        reason = "it has no embeddings for some of its tokenizer's tokens"
    elif not hasattr(model.config, "max_position_embeddings"):
        reason = "its configuration has no max_position_embeddings"
    else:
        return model
    raise BenchError(f"base_model={model_name} cannot be used: {reason}. Set base_model to another model.")


def _build_tiny_model(vocabulary_size: int) -> Any:
    """Return an untrained one-layer Llama model. Its seed is fixed, so its weights do not need to be saved."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=vocabulary_size,
        hidden_size=TINY_WIDTH,
        intermediate_size=2 * TINY_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=4,
        # The output layer is frozen, and with the default of 0.02 no hidden state can give a token a high probability.
        initializer_range=0.2,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return LlamaForCausalLM(config)
