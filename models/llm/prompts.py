"""Prompt templates in English and Chinese, with the same information as the prompts in the paper's Table 7."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bench.data.examples import Example, Query, TrainingData
from bench.errors import BenchError
from bench.nn.vocabulary import Vocabulary

from .settings import PROMPT_FIELD_PATTERN, RankingSettings


class PromptTemplates(NamedTuple):
    """The format strings of one language that all prompts share."""

    task: str
    personas: str
    path: str
    target: str
    conversation: str
    speaker_turn: str
    partner_turn: str
    separator: str
    reply: str
    reply_on_topic: str
    choose_personas: str
    reply_with_choice: str


PROMPT_TEMPLATES = {
    "en": PromptTemplates(
        task="You are chatting with a partner. Lead the chat to topics that suit the personas.",
        personas="Personas:\n{}",
        path="Topics so far: {}",
        target="Steer step by step towards: {}",
        conversation="Chat:\n{}",
        speaker_turn="You: {}",
        partner_turn="Partner: {}",
        separator=", ",
        reply="Write your next message.",
        reply_on_topic="Write your next message, on this topic: {}",
        choose_personas="Do not reply yet. First list only the personas that will matter in your next message.",
        reply_with_choice="Now write your next message, drawing on the personas that you listed.",
    ),
    "zh": PromptTemplates(
        task="你正在和对方聊天。请把聊天引向符合人物画像的话题。",
        personas="人物画像：\n{}",
        path="已经聊过的话题：{}",
        target="请逐步引向：{}",
        conversation="聊天记录：\n{}",
        speaker_turn="你：{}",
        partner_turn="对方：{}",
        separator="、",
        reply="请写出你的下一句话。",
        reply_on_topic="请围绕这个话题写出你的下一句话：{}",
        choose_personas="先不要回复。请先只列出与你的下一句话有关的人物画像。",
        reply_with_choice="现在请结合你列出的人物画像，写出你的下一句话。",
    ),
}


class FewShotTemplates(NamedTuple):
    """The additional format strings for a model that is not fine-tuned."""

    topic_list: str
    example: str
    example_topics: str
    example_reply: str
    after_examples: str
    rank_topics: str
    reply_format: str


FEW_SHOT_TEMPLATES = {
    "en": FewShotTemplates(
        topic_list="These are the possible topics: {}",
        example="An example from another chat:\n{}",
        example_topics="The topics of your next message were: {}",
        example_reply="Your next message was: {}",
        after_examples="Now the present chat:\n{}",
        rank_topics="Do not reply yet. Which topic will your next message have? Give the {} likeliest topics as a "
        "numbered list, the best first. Each is a single keyword or a name. Write nothing else.",
        reply_format="Give the message alone, in one or two short sentences.",
    ),
    "zh": FewShotTemplates(
        topic_list="可选的话题有：{}",
        example="另一段聊天的示例：\n{}",
        example_topics="你的下一句话的话题是：{}",
        example_reply="你的下一句话是：{}",
        after_examples="下面是当前的聊天：\n{}",
        rank_topics="先不要回复。你的下一句话会是什么话题？请用编号列表给出最可能的{}个话题，最可能的排在最前。"
        "每个话题只写一个关键词或名称，不要写其他内容。",
        reply_format="只写这句话本身，简短一些。",
    ),
}


class _PromptBuilder(ABC):
    """Formats the dialogue context of a query. Subclasses define how it is truncated."""

    def __init__(self, data: TrainingData) -> None:
        self.templates, self.topics = PROMPT_TEMPLATES[data.language], data.topics

    @abstractmethod
    def _truncate_text(self, text: str) -> str:
        """Return the suffix of `text`, a conversation or a topic path, that fits the prompt's length limit."""

    def _format_fields(self, query: Query, personas: Sequence[str]) -> dict[str, str]:
        """Return the text of `personas`, and of the path, target and conversation of `query`, by field name."""
        templates = self.templates
        turns = (
            (templates.speaker_turn if turn.speaker == query.speaker else templates.partner_turn).format(turn.text)
            for turn in query.history
        )
        return {
            "personas": "\n".join(personas),
            "path": self._truncate_text(self._join_topic_names(query.path)),
            "target": self._join_topic_names(query.target),
            "conversation": self._truncate_text("\n".join(turns)),
        }

    def _format_context(self, query: Query, personas: Sequence[str]) -> list[str]:
        """Return the prompt section of each non-empty field."""
        fields = self._format_fields(query, personas)
        return [getattr(self.templates, name).format(text) for name, text in fields.items() if text]

    def _join_topic_names(self, topics: Sequence[int]) -> str:
        return self.templates.separator.join(self.topics[topic] for topic in topics)


class PaperPromptBuilder(_PromptBuilder):
    """Builds the prompts of the paper's three fine-tuned models."""

    def __init__(self, data: TrainingData, vocabulary: Vocabulary, max_tokens: int) -> None:
        """Truncate the conversation and the topic path of each prompt to their last `max_tokens` tokens."""
        super().__init__(data)
        self.vocabulary, self.max_tokens = vocabulary, max_tokens

    def build_direct_prompt(self, query: Query) -> str:
        """Return the prompt that requests a reply to `query` without a topic."""
        return self._build_message(query, query.personas, self.templates.reply)

    def build_choice_prompt(self, query: Query) -> str:
        """Return the prompt that requests the personas that are relevant to the next turn of `query`."""
        return self._build_message(query, query.personas, self.templates.choose_personas)

    @property
    def follow_up_prompt(self) -> str:
        """The user message that follows the persona choice and requests the reply."""
        return self.templates.reply_with_choice

    def build_guided_prompt(self, query: Query, personas: Sequence[str], topic: int) -> str:
        """Return the prompt that requests a reply to `query` about `topic` and includes only `personas`."""
        return self._build_message(query, personas, self.templates.reply_on_topic.format(self.topics[topic]))

    def _build_message(self, query: Query, personas: Sequence[str], instruction: str) -> str:
        return "\n".join([self.templates.task, *self._format_context(query, personas), instruction])

    def _truncate_text(self, text: str) -> str:
        """Return the last `max_tokens` tokens of `text`, without a leading character that the truncation splits."""
        (token_ids,) = self.vocabulary.encode_texts([text])
        return self.vocabulary.decode_tokens(token_ids[-self.max_tokens :]).lstrip("\N{REPLACEMENT CHARACTER}")


class FewShotPromptBuilder(_PromptBuilder):
    """Builds few-shot prompts without a tokenizer, so that API models and local models receive identical text.

    The examples are embedded in the user message. As separate chat turns, they would lead a model to imitate their
    length of one or two topics.
    """

    def __init__(self, data: TrainingData, settings: RankingSettings, for_replies: bool) -> None:
        """Prepare the preamble and the examples: for reply prompts if `for_replies`, and else for ranking prompts."""
        super().__init__(data)
        self.few_shot_templates, self.max_characters = FEW_SHOT_TEMPLATES[data.language], settings.context_characters
        self.ranked_topic_count, self.preamble = settings.ranked_topics, [self.templates.task]
        self.topic_prompt, self.reply_prompt = settings.topic_prompt, settings.reply_prompt
        if not for_replies and len(data.topics) <= settings.listed_topics:
            # Sort the topics, because the order of `data.topics` reveals their frequency.
            self.preamble.append(
                self.few_shot_templates.topic_list.format(self.templates.separator.join(sorted(data.topics)))
            )
        examples = data.train.reply_examples if for_replies else data.train.topic_examples
        format_output = self._format_example_reply if for_replies else self._format_example_topics
        self.examples = [
            self._format_example(example, format_output) for example in _sample_shots(examples, settings.shots)
        ]

    def build_ranking_prompt(self, query: Query) -> str:
        if self.topic_prompt:
            return self._fill_template(self.topic_prompt, query, ())
        return self._build_message(query, self.few_shot_templates.rank_topics.format(self.ranked_topic_count))

    def build_reply_prompt(self, query: Query, reply_topics: Sequence[int]) -> str:
        """Return the prompt that requests a reply to `query`, about the first of `reply_topics` if there is one."""
        if self.reply_prompt:
            return self._fill_template(self.reply_prompt, query, reply_topics[:1])
        instruction = (
            self.templates.reply_on_topic.format(self.topics[reply_topics[0]]) if reply_topics else self.templates.reply
        )
        return self._build_message(query, f"{instruction}\n{self.few_shot_templates.reply_format}")

    def _fill_template(self, template: str, query: Query, reply_topics: Sequence[int]) -> str:
        """Return the user's `template` with each field replaced, in one pass, so dialogue text is never a field."""
        fields = self._format_fields(query, query.personas) | {
            "topic": self._join_topic_names(reply_topics),
            "topics": self.templates.separator.join(sorted(self.topics)) if "{topics}" in template else "",
            "count": str(self.ranked_topic_count),
            "examples": "\n\n".join(self.examples),
        }
        return PROMPT_FIELD_PATTERN.sub(lambda match: fields[match[1]], template)

    def _build_message(self, query: Query, instruction: str) -> str:
        """Return the preamble, the examples, the context of `query` and `instruction` as one message."""
        query_section = "\n".join([*self._format_context(query, query.personas), instruction])
        query_section = self.few_shot_templates.after_examples.format(query_section) if self.examples else query_section
        return "\n\n".join([*self.preamble, *self.examples, query_section])

    def _format_example(self, example: Example, format_output: Callable[[Example], str]) -> str:
        lines = [*self._format_context(example.query, example.query.personas), format_output(example)]
        return self.few_shot_templates.example.format("\n".join(lines))

    def _format_example_topics(self, example: Example) -> str:
        return self.few_shot_templates.example_topics.format(self._join_topic_names(example.labels))

    def _format_example_reply(self, example: Example) -> str:
        return self.few_shot_templates.example_reply.format(example.reply)

    def _truncate_text(self, text: str) -> str:
        return text[-self.max_characters :]


def _sample_shots(examples: Sequence[Example], shot_count: int) -> list[Example]:
    """Return `shot_count` of `examples`, independent of query and run seed. A smaller count gives a prefix."""
    if shot_count > len(examples):
        raise BenchError(
            f"shots is {shot_count}, but the training split has only {len(examples)} examples. Lower shots."
        )
    return random.Random(0).sample(examples, len(examples))[:shot_count] if shot_count else []
