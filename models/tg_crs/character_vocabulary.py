"""The vocabulary of a Chinese GPT-2, whose own tokenizer is BERT's."""

from collections.abc import Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers


class CharacterVocabulary:
    """A lossless vocabulary over the entries of a BERT tokenizer.

    BERT's tokenizer discards case and whitespace and has an unknown token, all of which would underestimate perplexity.
    Here a word or number is one entry if there is one, and is otherwise split into characters. A character without an
    entry is encoded as UTF-8 bytes, for which 256 entries are added.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.start, self.end = int(tokenizer.cls_token_id), int(tokenizer.sep_token_id)
        bert_vocabulary = tokenizer.get_vocab()
        first_byte_id = max(bert_vocabulary.values()) + 1
        self.size = first_byte_id + 256
        id_by_token = bert_vocabulary | {f"<0x{byte:02X}>": first_byte_id + byte for byte in range(256)}
        self.tokenizer = Tokenizer(models.BPE(id_by_token, [], byte_fallback=True, ignore_merges=True))
        self.tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[a-z]+|[0-9]+|[\s\S]"), "isolated")
        self.tokenizer.decoder = decoders.ByteFallback()
        reachable_ids = {ids[0] for ids in self.encode_texts(list(bert_vocabulary)) if len(ids) == 1}
        self.suppressed_token_ids: Sequence[int] = sorted(set(range(first_byte_id)) - reachable_ids - {self.end})
        """The ids that tokenization never produces, such as [UNK] and ##ing, except the end token."""

    def __len__(self) -> int:
        return self.size

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each of `texts`, without special tokens."""
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(list(texts))]

    def decode_tokens(self, ids: Sequence[int]) -> str:
        """Return the text that `ids` encodes, without leading or trailing whitespace."""
        return self.tokenizer.decode(list(ids)).strip()
