from torch import nn

from bench.nn.model import NeuralModel, NeuralSettings


class Network(nn.Module):
    def __init__(self, width, topic_count):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, topic_count))

    def forward(self, batch):
        return self.layers(batch["utterance"])


class FrozenEncoder(NeuralModel):
    """A linear classifier on a frozen encoder's vector of the last utterance."""

    name = "frozen-encoder"

    class Settings(NeuralSettings):
        learning_rate: float = 0.003

    # Any Hugging Face text encoder. Without the `cpu` entry, that profile would select a small BERT.
    profiles = {
        name: {"encoder": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"} for name in ("cpu", "paper")
    }

    def build(self, data):
        self.encoder = self.load_pretrained_encoder(data)
        return Network(self.encoder.width, len(data.topics))

    def encode(self, queries):
        texts = [query.history[-1].text if query.history else "" for query in queries]
        return {"utterance": self.encoder.embed_sentences(texts)}
