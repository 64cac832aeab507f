"""Where a model's files are, and how transformers is asked to read them."""

import codecs
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mdha._files import read_json, read_text
from mdha.errors import InputError, MdhaError, brief

TRUST = "if you trust its code, pass --trust-remote-code"
ADAPTER = "adapter_config.json"
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SETTINGS = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json", ADAPTER),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *WEIGHTS[1::2],
)
_TEXTS = (*_SETTINGS, "modules.json", "vocab.json", "merges.txt", "vocab.txt", "chat_template.jinja")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def is_pretrained(source: Any) -> bool:
    """Whether a SOURCE is one for `open_pretrained`."""
    return in_hub_format(source) and not Repository.of(source, False).is_tranception()


def in_hub_format(source: object) -> bool:
    """Whether a SOURCE is `hf:NAME` or a folder as transformers or peft saves them."""
    if isinstance(source, str) and source.startswith("hf:"):
        return True
    if not isinstance(source, str | os.PathLike) or source == "demo":
        return False
    config = Path(source) / "config.json"
    if os.path.isfile(config):
        return "model_type" in read_json(config)
    return any(os.path.isfile(Path(source, name)) for name in (ADAPTER, "modules.json"))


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
        return cls(os.fspath(source), trust_remote_code=trusted)

    def __str__(self) -> str:
        return self.name if self.revision == "main" else f"{self.name}@{self.revision}"

    @property
    def place(self) -> str:
        """For a library that reads the whole of it, with any adapter."""
        return self.name if self.has(ADAPTER) else self._plain

    def load(self, what: str, auto_class: Any, **options: Any) -> Any:
        """Always without an adapter, which transformers would otherwise add by itself."""
        place = self._plain
        with self.reading(what):
            return auto_class.from_pretrained(
                place, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )

    @cached_property
    def _plain(self) -> str:
        """The name itself, or a folder of links to its files that has no adapter and no byte-order mark.

        transformers passes over some files that it cannot parse, and names no cause for the others.
        """
        texts = {name: file for name in _TEXTS if (file := self.file(name))}
        for name in texts.keys() & _SETTINGS:
            read_json(texts[name])
        marked = {name for name, file in texts.items() if _is_marked(file)}
        if not marked and ADAPTER not in texts:
            return self.name
        links = Path(tempfile.mkdtemp(prefix="mdha-"))
        weakref.finalize(self, shutil.rmtree, links, ignore_errors=True)
        for file in self._folder().iterdir():
            if file.name in marked - {ADAPTER}:
                (links / file.name).write_text(read_text(file), "utf-8")
            elif file.name != ADAPTER:
                (links / file.name).symlink_to(file.absolute())
        return str(links)

    def _folder(self) -> Path:
        from huggingface_hub import snapshot_download

        if os.path.isdir(self.name):
            return Path(self.name)
        weights = "*.safetensors" if self.has(*WEIGHTS[:2]) else "pytorch_model*.bin"
        patterns = ["*.json", "*.txt", "*.jinja", "*.model", "*.spm", "*.py", weights]
        with self.reading("files"):
            return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=patterns))

    def file(self, name: str) -> Path | None:
        from transformers.utils import cached_file

        with self.reading(name):
            found = cached_file(self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def has(self, *names: str) -> bool:
        """Whether any of these files is there."""
        return any(map(self.file, names))

    def fields(self, name: str) -> dict[str, Any]:
        """Of a JSON file. Empty if it is not there."""
        return read_json(file) if (file := self.file(name)) else {}

    def config_fields(self) -> dict[str, Any]:
        if (file := self.file("config.json")) is None:
            raise InputError(f"{self} has no config.json; check the name, your access and the network")
        return read_json(file)

    def is_tranception(self) -> bool:
        """Its config may call it GPT-2, which has no convolutions."""
        if not self.has("config.json") and self.has(ADAPTER, "modules.json"):
            return False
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
            cause = brief(error).replace(vars(self).get("_plain", self.name), self.name)
            raise InputError(f"transformers cannot read the {what} of {self}: {cause}") from error


def _is_marked(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4).startswith(_MARKS)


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
