"""Separates the answer in a language model's output from reasoning, tool calls, template tokens and Markdown."""

import re

_HIDDEN_TAG_NAMES = (
    "think|thinking|thought|thoughts|reasoning|reflection|analysis|scratchpad|seed:think|"
    "tool_calls?|tool_use|tool_response|tool_result|function_calls?|function_results|function"
)
_HIDDEN_BLOCK_DELIMITERS = [
    (rf"<(?P<tag>{_HIDDEN_TAG_NAMES})(?:[ =][^<>\n]{{0,200}})?>", r"</(?P=tag)>"),
    (r"\[THINK\]", r"\[/THINK\]"),
    ("◁think▷", "◁/think▷"),
    (r"<\|(?:begin_of_thought|START_THINKING|START_ACTION)\|>", r"<\|(?:end_of_thought|END_THINKING|END_ACTION)\|>"),
    (r"<\|channel>thought", r"<channel\|>"),
    (r"<\|channel\|>(?:analysis|commentary)", r"<\|(?:end|call)\|>"),
    (r'<details type="(?:reasoning|tool_calls)"', "</details>"),
    (r"<[|｜]tool[_▁]calls[_▁](?:section_)?begin[|｜]>", r"<[|｜]tool[_▁]calls[_▁](?:section_)?end[|｜]>"),
    (r"<\|python_tag\|>", r"(?=<\|eo[mt]_id\|>)"),
    (r"\[TOOL_CALLS\]", "(?=</s>)"),
    ("```tool_(?:code|call|output)", "```"),
    (r"\AThinking\.\.\.\n(?=.*\.\.\.done thinking\.)", r"\.\.\.done thinking\."),
]
"""The start and end patterns of text that is not addressed to the reader. A token limit may cut off the end."""
_HIDDEN_BLOCK = re.compile(
    "|".join(rf"{start}.*?(?:{end}|\Z)" for start, end in _HIDDEN_BLOCK_DELIMITERS), re.DOTALL | re.IGNORECASE
)
# A chat template may put the start of the block in the prompt. A decoder may drop the tokens of the Harmony format.
_UNOPENED_REASONING = re.compile(
    r"\A(?:.*(?:</(?:seed:)?think(?:ing)?>|\[/THINK\]|◁/think▷)|analysis.*assistantfinal)", re.DOTALL | re.IGNORECASE
)
_ANSWER_BLOCK = re.compile(r"<(answer|final_answer|response|reply|output)>(.*?)(?:</\1>|\Z)", re.DOTALL)
_ROLE_HEADER = re.compile(
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<\|start\|>|<start_of_turn>|<\|turn>|<[|｜])"
    r"(?P<role>system|developer|user|assistant|model|tool|ipython)\b(?:[|｜]>)?|(?P<instruction>\[/?INST\])",
    re.IGNORECASE,
)
_END_TOKEN = re.compile(
    r"</s>|<eos>|<end_of_turn>|<turn\|>|\[SEP\]|__end__|<[|｜]end▁of▁sentence[|｜]>|"
    r"<\|(?:im_end|eot_id|eom_id|end|return|endoftext|end_of_text)\|>"
)
_TEMPLATE_TOKEN = re.compile(
    r"<\|channel\|>final|<[|｜][^<>\s]{1,40}[|｜]>|<(?:s|pad|bos|extra_id_\d+)>|\[(?:CLS|PAD)\]|__(?:start|null)__"
)
_HAS_MARKUP = re.compile(r"[<\[◁`]|__|\AThinking|\Aanalysis")

_HAS_MARKDOWN = re.compile(r"[*_`~#>\[+•-]")
_FENCE_OR_RULE = re.compile(r"^ {0,3}(?:```[\w+-]*|~~~\w*|[-*_]{3,}) *$", re.MULTILINE)
_BLOCK_PREFIX = re.compile(r"^ {0,3}(?:#{1,6} |> )+", re.MULTILINE)
_LIST_MARKER = re.compile(r"^ *(?:[-*+•]|\d{1,2}\.) +(?=\S)", re.MULTILINE)
_LINK = re.compile(r"!?\[([^\[\]\n]+)\]\((?:https?://|/|#)[^\s()]*\)")
_INLINE_SPANS = [
    re.compile(pattern)
    for pattern in (
        r"(?<!`)`{1,3}([^`\n]+)`{1,3}",
        r"(?<![A-Za-z0-9*])\*([^*\s](?:[^*\n]*[^*\s])?)\*(?![A-Za-z0-9*])",
        r"(?<![A-Za-z0-9*])\*{2,3}([^*\s](?:[^*\n]*[^*\s])?)\*{2,3}",
        r"(?<![A-Za-z0-9_])_{1,3}([^_\s](?:[^_\n]*[^_\s])?)_{1,3}(?![A-Za-z0-9_])",
        r"~~([^~\s](?:[^~\n]*[^~\s])?)~~",
    )
]


def extract_answer(text: str, keep_list_markers: bool = False) -> str:
    """Return the plain text that a person would read as the answer in a language model's output.

    Args:
        text: The output.
        keep_list_markers: Whether to retain the bullets and numbers of list items.

    Returns:
        The answer. It is empty if `text` has only reasoning or tool calls.
    """
    text = strip_model_markup(text)
    if _HAS_MARKDOWN.search(text):
        text = _LINK.sub(r"\1", _BLOCK_PREFIX.sub("", _FENCE_OR_RULE.sub("", text)))
        for pattern in _INLINE_SPANS:
            text = pattern.sub(r"\1", text)
    if keep_list_markers:
        return text.strip("\n").rstrip()
    # A single line that starts with a number, such as "42. that is my age", is not a list.
    return (_LIST_MARKER.sub("", text) if "\n" in text.strip() or not text[:1].isdigit() else text).strip()


def strip_model_markup(text: str) -> str:
    """Return `text` without reasoning, tool calls and template tokens. Text that has none is returned unchanged."""
    if not _HAS_MARKUP.search(text):
        return text
    answer = _select_assistant_message(_UNOPENED_REASONING.sub("", _HIDDEN_BLOCK.sub("", text)))
    answer = match[2] if (match := _ANSWER_BLOCK.search(answer)) else answer
    return text if answer == text else answer.strip()


def _select_assistant_message(text: str) -> str:
    """Return the answer among the messages that template tokens delimit in `text`, without those tokens.

    It is the last if `text` repeats the prompt, and otherwise the first: a model may continue past its turn.
    """
    messages: list[tuple[bool, str]] = []
    is_assistant, start = True, 0
    for header in [*_ROLE_HEADER.finditer(text), None]:
        segments = _END_TOKEN.split(text[start : header.start() if header else None])
        contents = (_TEMPLATE_TOKEN.sub("", segment) for segment in segments)
        if content := next(filter(str.strip, contents), ""):
            messages.append((is_assistant, content))
        if header:
            is_assistant = (header["role"] or header["instruction"]).lower() in ("assistant", "model", "[/inst]")
            start = header.end()
    answers = [content for is_answer, content in messages if is_answer] or [""]
    return answers[0 if messages and messages[0][0] else -1]
