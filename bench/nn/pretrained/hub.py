"""Loading of a Hugging Face model at a pinned revision, from the hub or from a local directory."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from bench.errors import BenchError


@dataclass(frozen=True)
class PretrainedRevision:
    """A pretrained model's revision at the start of training, so that a saved model reloads the same weights."""

    name: str
    revision: str
    """The commit hash on the hub, or a digest of the files in the local directory."""

    @classmethod
    def resolve_revision(cls, name: str) -> Self:
        """Return the current revision of `name`, which is a hub repository or a local directory."""
        from huggingface_hub import hf_hub_download

        with guard_model_loading(name):
            if Path(name).is_dir():
                return cls(name, _hash_directory(Path(name)))
            return cls(name, Path(hf_hub_download(name, "config.json")).parent.name)

    def load_component(self, component_class: Any, **options: Any) -> Any:
        """Return `component_class.from_pretrained` at this revision, for a transformers class such as `AutoModel`."""
        with guard_model_loading(self.name):
            if not Path(self.name).is_dir():
                options["revision"] = self.revision
            elif _hash_directory(Path(self.name)) != self.revision:
                raise BenchError(f"{self.name} has changed since training began. Restore it, or train again.")
            # Weights that the checkpoint lacks, such as a pooler's, get the same initial values in every run.
            torch.default_generator.manual_seed(0)
            return component_class.from_pretrained(self.name, **options)


@contextmanager
def guard_model_loading(name: str) -> Iterator[None]:
    """Wrap the loading of the model `name`: silence transformers, restore the RNG state, and raise `BenchError`."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except (OSError, ValueError) as error:
        raise BenchError(
            f"The pretrained model {name} could not be loaded: {str(error).strip().splitlines()[0]} "
            "Check the name and the network connection, run `hf auth login` if the model is gated, or specify a "
            "directory that contains it."
        ) from None


def _hash_directory(directory: Path) -> str:
    """Return 40 hex digits of a SHA-256 digest of the names and contents of the top-level files in `directory`."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, directory.iterdir())):
        with path.open("rb") as file:
            digest.update(ascii(path.name).encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]
