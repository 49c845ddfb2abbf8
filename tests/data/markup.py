"""The ways in which language models and their servers wrap an answer, which `ANSWER` stands for."""

_REASONING = "Options:\n1. elk\n2. fox\nNeither."
MODEL_MARKUP_TEMPLATES = [
    f"<think>\n{_REASONING}\n</think>\n\nANSWER",
    f"{_REASONING}\n</think>\nANSWER",
    f"ANSWER<thinking>{_REASONING}</thinking>",
    f"[THINK]{_REASONING}[/THINK]ANSWER",
    f"◁think▷{_REASONING}◁/think▷ANSWER",
    f"<reasoning>{_REASONING}</reasoning><answer>ANSWER</answer>",
    f"<|begin_of_thought|>{_REASONING}<|end_of_thought|><|begin_of_solution|>ANSWER<|end_of_solution|>",
    f"<|channel|>analysis<|message|>{_REASONING}<|end|><|start|>assistant<|channel|>final<|message|>ANSWER<|return|>",
    f"analysis{_REASONING}assistantfinalANSWER",
    f"Thinking...\n{_REASONING}\n...done thinking.\n\nANSWER",
    '<tool_call>\n{"name": "search"}\n</tool_call>\nANSWER',
    "<function=search>{}</function>ANSWER",
    "<pad> ANSWER</s><pad><pad>",
    "</s><s>ANSWER</s>",
    "[CLS] ANSWER [SEP] [PAD]",
    "__start__ ANSWER __end__",
    "<|im_start|>assistant\nANSWER<|im_end|>\n<|im_start|>user\nelk<|im_end|>\n<|im_start|>assistant\nfox",
    "<|im_start|>user\nelk<|im_end|>\n<|im_start|>assistant\nANSWER<|im_end|>",
    "<|start_header_id|>assistant<|end_header_id|>\n\nANSWER<|eot_id|>",
    "<s>[INST] elk [/INST] ANSWER</s>",
    "<start_of_turn>model\nANSWER<end_of_turn>",
    "ANSWER<｜end▁of▁sentence｜>",
    "```text\nANSWER\n```",
]
MARKUP_TEMPLATES = [
    *MODEL_MARKUP_TEMPLATES,
    *(f"{delimiter}ANSWER{delimiter}" for delimiter in ("*", "**", "***", "_", "__", "`")),
    *(f"{prefix} ANSWER" for prefix in ("###", ">", "-")),
    "[ANSWER](https://example.org/a)",
]
