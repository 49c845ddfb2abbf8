"""TG-CRS, and the three baselines of its paper that each use one of its inputs."""

from .published import get_published_results
from .reply import TopicConditionedGenerator
from .topics import BertSelector


class TGCRSSelector(BertSelector):
    """TG-CRS's topic selector, with one BERT for each of the three inputs."""

    inputs = ("conversation", "path", "profile")


class ProfileSelector(BertSelector):
    """Profile-BERT's topic selector."""

    inputs = ("profile",)


class TGCRS(TopicConditionedGenerator):
    """Three BERTs read the conversation, the topic path and the profile; GPT-2 replies on the chosen topic."""

    name = "tg-crs"
    title = "TG-CRS"
    group = "main"
    published = get_published_results(name)
    needs = ("personas",)
    Selector = TGCRSSelector
    profiles = {"quick": {"epochs": 5, "max_steps": 45}}


class ProfileBert(TopicConditionedGenerator):
    """BERT reads each profile sentence with the target, and nothing of the dialogue; GPT-2 replies."""

    name = "profile-bert"
    title = "Profile-BERT"
    group = "main"
    published = get_published_results(name)
    needs = ("personas",)
    Selector = ProfileSelector
    profiles = {"quick": {"epochs": 5, "max_steps": 36}}


class ConversationBert(BertSelector):
    """BERT reads the last utterances and the target."""

    name = "conversation-bert"
    title = "Conversation-BERT"
    group = "other"
    published = get_published_results(name)
    inputs = ("conversation",)
    profiles = {"quick": {"epochs": 11, "max_steps": 120}}


class TopicBert(BertSelector):
    """BERT reads the topic path and the target."""

    name = "topic-bert"
    title = "Topic-BERT"
    group = "other"
    published = get_published_results(name)
    inputs = ("path",)
    profiles = {"quick": {"epochs": 16, "max_steps": 130}}
