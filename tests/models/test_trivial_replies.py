import random
from dataclasses import replace

import numpy as np
import pytest

from bench.errors import BenchError
from bench.models.reply_baselines import ConstantReply, NearestReply, compute_total_bleu
from bench.scoring.replies import compute_bleu
from tests.models.tiny_data import ANT, BEE, CAT, FOX, build_tiny_data, make_dialogue, make_query, train_tiny_model


def make_text_dialogue(context, reply, topic):
    """Return a dialogue from the topic "ant" to `topic`, whose turns have the texts `context` and `reply`."""
    dialogue = make_dialogue("ant", topic)
    context_turn, reply_turn = dialogue.turns
    return replace(dialogue, turns=(replace(context_turn, text=context), replace(reply_turn, text=reply)))


def test_total_bleu_equals_sum_of_bleu_over_references():
    rng = random.Random(0)
    replies, references = ([rng.choices(tokens, k=index % 9) for index in range(30)] for tokens in ("abcd", "bcde"))
    expected = [sum(compute_bleu(reply, reference)["bleu-1"] for reference in references) for reply in replies]
    np.testing.assert_allclose(compute_total_bleu(replies, references), expected)


def test_constant_reply_selects_training_reply_by_validation_bleu():
    data = build_tiny_data(
        [*[make_dialogue("ant", "bee")] * 3, make_dialogue("ant", "cat dog")], [make_dialogue("ant", "cat elk")]
    )
    model = train_tiny_model(ConstantReply, data, "reply")
    assert model.generate([make_query([ANT]), make_query([FOX])], [(), ()]) == ["cat dog"] * 2


def test_nearest_reply_selects_by_topic_then_context_similarity():
    examples = [("the sun", "one", "bee"), ("the rain", "two", "bee"), ("the snow", "three", "cat"), ("", "four", "")]
    model = train_tiny_model(
        NearestReply, build_tiny_data([make_text_dialogue(*example) for example in examples]), "reply"
    )

    def generate_reply(context, *topics):
        return model.generate([make_query([ANT], texts=[context])], [topics])[0]

    assert generate_reply("rain again", BEE) == "two"
    assert generate_reply("rain again", FOX, CAT) == "three", "the first topic that has a training reply is used"
    assert generate_reply("the sun", ANT) == "four", "a reply without labels is indexed under the last path topic"
    assert generate_reply("snow", FOX) == "three", "if no topic has a training reply, all replies are searched"


@pytest.mark.parametrize("model_class", [ConstantReply, NearestReply])
def test_training_rejects_data_without_replies(model_class):
    with pytest.raises(BenchError, match="no reply"):
        train_tiny_model(model_class, build_tiny_data([]), "reply")
