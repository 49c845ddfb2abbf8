"""A synthetic dataset with a ground-truth persona for each label.

Topics are grouped into themes of five. A theme has two personas, each linked to two of its topics, and a user has at
most one persona of a theme. The user mentions a theme, and the guide replies with a topic of the user's persona for
that theme. The context therefore determines the active persona, and the persona determines the possible next topics.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.dataset import DataFolder, Dataset
from bench.data.graphs import Edge, build_graph

# Each entry has the theme's main topic, a location node that is not a topic, and each persona with its two topics.
THEMES = [
    ("garden", "yard", {"i keep bees": "honey hive", "i grow vegetables": "tomato carrot"}),
    ("music", "concert", {"i play in a rock band": "guitar drum", "i sit in an orchestra": "violin cello"}),
    ("sport", "stadium", {"i love ball games": "football tennis", "i train for races": "marathon bicycle"}),
    ("food", "kitchen", {"i bake every morning": "bread cake", "i cook italian dinners": "pasta pizza"}),
    ("travel", "airport", {"i spend summers by the sea": "beach island", "i climb in the alps": "mountain glacier"}),
    ("animal", "zoo", {"i foster pets": "dog cat", "i live on a farm": "horse sheep"}),
    ("book", "library", {"i write verse": "poem rhyme", "i read crime stories": "detective mystery"}),
    ("art", "museum", {"i paint on sundays": "canvas brush", "i make pottery": "clay vase"}),
    ("science", "laboratory", {"i watch the night sky": "planet telescope", "i dig up old bones": "fossil dinosaur"}),
    ("film", "cinema", {"i like to be scared": "ghost vampire", "i like to laugh": "comedy cartoon"}),
    ("drink", "cafe", {"i work as a barista": "coffee tea", "i press my own fruit": "juice cider"}),
    ("game", "club", {"i enjoy thinking hard": "chess puzzle", "i like to gamble": "poker dice"}),
]
USER_TEMPLATES = ("i was thinking about {} today .", "can we talk about {} ?", "my friend asked me about {} .")
USER_REJECTION_TEMPLATES = ("enough about {} , tell me about {} .", "i am tired of {} . how about {} ?")
GUIDE_TEMPLATES = ("then you might enjoy {} .", "that reminds me of {} .", "what do you think of {} ?")
GUIDE_REQUEST_TEMPLATES = ("shall i suggest something about {} ?", "would you like a tip on {} ?")
GUIDE_BACKCHANNELS = ("i see , please go on .", "that sounds nice .", "tell me more .")
SPLIT_SIZES = {"train": 300, "valid": 40, "test": 80}
USER_COUNT = 60


@dataclass(frozen=True)
class Persona:
    """A persona sentence and the topics that it is linked to."""

    text: str
    linked_topics: tuple[str, ...]
    theme_topics: tuple[str, ...]
    """The five topics of the persona's theme, with the main topic first."""


class Demo(Dataset):
    """Synthetic dialogues with known persona-topic links; needs no download."""

    name = "demo"
    title = "Demo (synthetic)"
    family = "demo"
    headline_track = "target"
    licence = "Apache-2.0"
    synthetic = True

    def fetch_files(self, data_directory: DataFolder) -> list[Path]:
        return []

    def read(self, folder: DataFolder) -> Corpus:
        rng = random.Random(0)
        persona_pairs = [_build_personas(theme, personas) for theme, _, personas in THEMES]
        users = [
            [rng.choice(pair) for pair in rng.sample(persona_pairs, rng.choice((4, 5)))] for _ in range(USER_COUNT)
        ]
        splits = {
            split: tuple(_generate_dialogue(f"{split}-{index}", users, rng) for index in range(size))
            for split, size in SPLIT_SIZES.items()
        }
        topics = tuple(sorted(topic for pair in persona_pairs for topic in pair[0].theme_topics))
        graph = build_graph("demo", topics, _iter_edges())
        return Corpus("en", topics, splits["train"], splits["valid"], splits["test"], graph)


def _build_personas(theme: str, personas: dict[str, str]) -> list[Persona]:
    """Return the personas of `theme`. `personas` maps each sentence to its space-separated linked topics."""
    topics = (theme, *" ".join(personas.values()).split())
    return [Persona(text, tuple(linked_topics.split()), topics) for text, linked_topics in personas.items()]


def _generate_dialogue(dialogue_id: str, users: list[list[Persona]], rng: random.Random) -> Dialogue:
    """Return a random dialogue of 8 to 10 turns with one of `users`, each of which is a list of personas."""
    user_index = rng.randrange(len(users))
    personas = users[user_index]
    turn_count = rng.choice((8, 9, 10))
    request_index = turn_count - 1 - turn_count % 2  # The guide's last turn, whose topics are the dialogue's target.
    active_index = rng.randrange(len(personas))
    turns: list[Turn] = []
    for turn_index in range(turn_count):
        if turn_index % 2:
            turns.append(_generate_guide_turn(personas, active_index, turn_index == request_index, rng))
            continue
        changes_theme = bool(turns) and rng.random() < 0.7
        if changes_theme:
            active_index = rng.choice([index for index in range(len(personas)) if index != active_index])
        rejected = turns[-1].topics[:1] if changes_theme and rng.random() < 0.2 else ()
        turns.append(_generate_user_turn(personas[active_index], rejected, rng))
    turns = [replace(turn, target=turns[request_index].labels) if turn.is_reply else turn for turn in turns]
    return Dialogue(
        dialogue_id, tuple(turns), f"user-{user_index}", {"guide": tuple(persona.text for persona in personas)}
    )


def _generate_user_turn(persona: Persona, rejected: tuple[str, ...], rng: random.Random) -> Turn:
    """Return a user turn that mentions a topic of the theme of `persona` and rejects the topics in `rejected`."""
    topic = persona.theme_topics[0] if rng.random() < 0.5 else rng.choice(persona.theme_topics[1:])
    text = rng.choice(USER_REJECTION_TEMPLATES if rejected else USER_TEMPLATES).format(*rejected, topic)
    return Turn("user", text, (topic,), rejected)


def _generate_guide_turn(personas: list[Persona], active_index: int, is_request: bool, rng: random.Random) -> Turn:
    """Return a guide turn labelled with topics of `personas[active_index]`, or occasionally an unlabelled one."""
    if not is_request and rng.random() < 0.12:
        return Turn("guide", rng.choice(GUIDE_BACKCHANNELS), is_reply=True)
    linked_topics = personas[active_index].linked_topics
    if rng.random() < 0.3:
        linked_topics = linked_topics[::-1]
    labels = linked_topics if is_request and rng.random() < 0.4 else linked_topics[:1]
    text = rng.choice(GUIDE_REQUEST_TEMPLATES if is_request else GUIDE_TEMPLATES).format(" and ".join(labels))
    return Turn(
        "guide", text, labels, labels=labels, is_reply=True, is_request=is_request, relevant_personas=(active_index,)
    )


def _iter_edges() -> Iterator[Edge]:
    for theme, location, personas in THEMES:
        yield theme, "AtLocation", location, 1.0
        for first_topic, second_topic in map(str.split, personas.values()):
            yield first_topic, "PartOf", theme, 2.0
            yield second_topic, "PartOf", theme, 1.0
            yield first_topic, "RelatedTo", second_topic, 1.5
            yield second_topic, "AtLocation", location, 1.0
