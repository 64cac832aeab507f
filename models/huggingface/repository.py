"""Where a model's files are, and how transformers is asked to read them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mdha._files import read_json
from mdha.errors import InputError, MdhaError, brief

TRUST = "if you trust its code, pass --trust-remote-code"
_SETTINGS = ("*config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "*.index.json")


def is_pretrained(source: Any) -> bool:
    """Whether a SOURCE is one for `open_pretrained`."""
    return in_hub_format(source) and not Repository.of(source, False).is_tranception()


def in_hub_format(source: object) -> bool:
    """Whether a SOURCE is `hf:NAME` or a folder as transformers saves them."""
    if isinstance(source, str) and source.startswith("hf:"):
        return True
    if not isinstance(source, str | os.PathLike) or source == "demo":
        return False
    config = Path(source) / "config.json"
    return os.path.isfile(config) and "model_type" in read_json(config)


@dataclass(frozen=True)
class Repository:
    """A folder, or a name on the hub."""

    name: str
    revision: str = "main"
    trust_remote_code: bool = False

    @classmethod
    def of(cls, source: str | os.PathLike[str], trust_remote_code: bool) -> "Repository":
        trusted = bool(trust_remote_code)  # With None, transformers would ask on stdin.
        if isinstance(source, str) and source.startswith("hf:"):
            name, at, revision = source.removeprefix("hf:").partition("@")
            if not name or (at and not revision):
                raise InputError(f"{source!r} is incomplete; write hf:NAME or hf:NAME@REVISION")
            return cls(name, revision or "main", trusted)
        if not os.path.isdir(source):
            raise InputError(f"{source} is not a folder")
        for pattern in _SETTINGS:
            for file in Path(source).glob(pattern):
                _check_settings(file)
        return cls(os.fspath(source), trust_remote_code=trusted)

    def __str__(self) -> str:
        return self.name if self.revision == "main" else f"{self.name}@{self.revision}"

    def load(self, what: str, auto_class: Any, **options: Any) -> Any:
        with self.reading(what):
            return auto_class.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )

    def file(self, name: str) -> Path | None:
        from transformers.utils import cached_file

        with self.reading(name):
            found = cached_file(self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def has(self, *names: str) -> bool:
        """Whether any of these files is there."""
        return any(map(self.file, names))

    def config_fields(self) -> dict[str, Any]:
        if (file := self.file("config.json")) is None:
            raise InputError(f"{self} has no config.json; check the name, your access and the network")
        return read_json(file)

    def is_tranception(self) -> bool:
        """Its config may call it GPT-2, which has no convolutions."""
        return "TranceptionLMHeadModel" in str(self.config_fields().get("architectures"))

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            with quiet():
                yield
        except MdhaError:
            raise
        except Exception as error:  # transformers passes on the errors of every library below it
            if "trust_remote_code" in str(error) and not self.trust_remote_code:
                raise InputError(f"the {what} of {self} needs custom code; {TRUST}") from None
            if "weights_only" in str(error):
                raise InputError(
                    f"the weights of {self} are damaged, or hold Python objects that are unsafe to load; "
                    "save them as safetensors"
                ) from None
            raise InputError(f"transformers cannot read the {what} of {self}: {brief(error)}") from error


def _check_settings(file: Path) -> None:
    """transformers passes over some files that it cannot parse, and names no cause for the others."""
    read_json(file)
    with file.open("rb") as stream:
        if not stream.read(1).isascii():
            raise InputError(f"{file} has a byte-order mark, which transformers cannot read; save it as plain UTF-8")


@contextmanager
def quiet() -> Iterator[None]:
    """Without transformers' own reports and progress bars. What matters in them becomes an error or a note."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda make, args, options: make(*args, **options | {"disable": True}))
    logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)
