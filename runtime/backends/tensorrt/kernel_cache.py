"""TensorRT-RTX compiles its kernels on the machine that runs them. They are kept there between starts."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from mdha._folders import write_file
from mdha.errors import BackendError, InputError

_log = logging.getLogger("mdha")


class KernelCache:
    """One for all the contexts of an engine. Its GPU must be current."""

    def __init__(self, file: Path) -> None:
        self._file, self._saved = file, b""
        self._cache: Any = None

    def attach(self, config: Any) -> None:
        if self._cache is None:
            self._cache = config.create_runtime_cache()
            with suppress(OSError):
                self._saved = self._file.read_bytes()
            if self._cache is not None and self._saved:
                self._cache.deserialize(self._saved)  # It stays empty if the file is damaged, or another driver's.
        if self._cache is None or not config.set_runtime_cache(self._cache):
            raise BackendError("TensorRT could not set up its kernel cache; its own message is above")

    def save(self) -> None:
        blob = None if self._cache is None else self._cache.serialize()
        if blob is None or (data := bytes(blob)) == self._saved:
            return
        self._saved = data
        try:
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_file(self._file, data)
        except (OSError, InputError):
            _log.warning("kernels will compile at each start, as %s is not writable; set MDHA_CACHE", self._file.parent)

    def close(self) -> None:
        self.save()
        self._cache = None
