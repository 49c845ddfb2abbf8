import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.data.text.model_text import extract_answer
from bench.data.text.script_conversion import ScriptConverter
from tests.data.markup import MARKUP_TEMPLATES


@pytest.mark.parametrize("template", MARKUP_TEMPLATES)
@given(answer=st.from_regex(r"[a-z我喜欢]{1,6}( [a-z]{1,6}){0,3}[.!?。]?", fullmatch=True))
def test_markup_does_not_change_answer(template, answer):
    assert extract_answer(template.replace("ANSWER", answer)) == answer


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 is 24",
        "i <3 you, and 1 < 2 > 0",
        "my_file_name and snake_case",
        "#1 fan",
        "42. that is my age",
        "a * b * c",
        "the <unk> saw <movie> [twice]",
        "-5 degrees",
    ],
)
def test_plain_text_is_unchanged(text):
    assert extract_answer(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "<think>never ending",
        '<tool_call>{"name": "f"}</tool_call>',
        '[TOOL_CALLS][{"name": "f"}]',
        "<|channel|>analysis<|message|>hm",
        "<|start|>assistant<|channel|>commentary to=functions.f<|message|>{}<|call|>",
    ],
)
def test_output_without_answer_is_empty(text):
    assert extract_answer(text) == ""


def test_nested_markdown_and_lists_become_plain_lines():
    assert (
        extract_answer("## Tips\n- **very *good* tea**\n- [a map](https://example.org)") == "Tips\nvery good tea\na map"
    )


@pytest.mark.parametrize(
    ("train_text", "other_text"), [("我们谈论历史", "我們談論歷史"), ("我們談論歷史", "我们谈论历史")]
)
def test_text_is_converted_to_script_of_training_split(train_text, other_text):
    convert_script = ScriptConverter([train_text], "zh")
    assert [convert_script(other_text), convert_script(train_text)] == [train_text] * 2
