import bench


class Scripts(bench.Dataset):
    """Text files with a line for each turn, such as `ana: the wind is up #wind`."""

    name = "scripts"

    def read(self, data_directory):
        files = sorted((data_directory.path / "scripts").glob("*.txt"))
        dialogues = [bench.Dialogue(file.stem, list(read_turns(file))) for file in files]
        test, valid = dialogues[::10], dialogues[1::10]
        train = [dialogue for index, dialogue in enumerate(dialogues) if index % 10 > 1]
        topics = sorted({topic for dialogue in train for turn in dialogue.turns for topic in turn.topics})
        return bench.Corpus("en", topics, train, valid, test)


def read_turns(file):
    for position, line in enumerate(file.read_text(encoding="utf-8").strip().splitlines()):
        speaker, _, utterance = line.partition(":")
        text, *topics = (part.strip() for part in utterance.split("#"))
        yield bench.Turn(speaker, text, topics, labels=topics if position else (), is_reply=position > 0)
