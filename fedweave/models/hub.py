"""Files of a model on the Hugging Face hub."""

from contextlib import suppress
from pathlib import Path


def hub_file(repository: str, *names: str, revision: str | None = None) -> Path:
    """The first of `names` that exists. The cache comes first, so workers never ask the hub."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    for name in names:
        if isinstance(held := try_to_load_from_cache(repository, name, revision=revision), str):
            return Path(held)
    for name in names[:-1]:
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(repository, name, revision=revision))
    return Path(hf_hub_download(repository, names[-1], revision=revision))
