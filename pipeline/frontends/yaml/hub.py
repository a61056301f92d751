"""Finds a model's files, in a folder or in a Hugging Face repository."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.base.errors import InputError, MachineError

SCHEME = "hf://"
CONFIG_FILE = "config.json"
MAX_TEXT_BYTES = 64 << 20


@dataclass(frozen=True)
class Hosted:
    """An address of the form `hf://owner/model[@revision][/file]`."""

    repository: str
    revision: str | None
    file: str | None

    @classmethod
    def parse(cls, address: str) -> Self:
        match = re.fullmatch(rf"{SCHEME}([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.+?))?/?", address)
        if not match:
            raise InputError(f"expected hf://owner/model[@revision][/file], found '{address}'")
        return cls(match[1], match[2], match[3])

    def fetch(self, names: Sequence[str]) -> Path:
        """Returns the first of these files that the repository has. One that is in the cache needs no network."""
        import huggingface_hub as hub
        from huggingface_hub import errors

        for name in names:
            if isinstance(cached := hub.try_to_load_from_cache(self.repository, name, revision=self.revision), str):
                return Path(cached)
        wanted, failure = f"{' or '.join(names)} of {self.repository}", None
        for name in names:
            try:
                return Path(hub.hf_hub_download(self.repository, name, revision=self.revision))
            except errors.EntryNotFoundError as error:
                failure = error
            except (errors.HfHubHTTPError, errors.HFValidationError) as error:
                raise InputError(f"Hugging Face did not serve {wanted}: {str(error).splitlines()[0]}") from None
        if isinstance(failure, errors.LocalEntryNotFoundError):  # a mirror may answer so for a file that it lacks
            raise MachineError(f"cannot download {wanted}: Hugging Face is out of reach, or has no such file")
        raise InputError(f"Hugging Face has no {wanted}")


def in_folder(folder: Path, names: Sequence[str]) -> Path:
    """Returns the first of these files that the folder has."""
    for name in names:
        if (folder / name).exists():
            return folder / name
    raise InputError(f"{folder} has no {' or '.join(names)}")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8 text')}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content
