"""Reading a file again after it was hashed, and getting the same bytes or an error.

Nothing maps a bundle's own files: a mapping follows later writes, and ends the process after a truncation.
"""

import hashlib
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from mdha.errors import BundleError

_BLOCK, _INLINE_BYTES = 2**17, 4096


@dataclass(frozen=True)
class CheckedFile:
    path: Path
    size: int
    sha256: str
    crcs: tuple[int, ...]
    """Of each block, from the pass that gave `sha256`."""

    @classmethod
    def hashed(cls, path: Path) -> "CheckedFile":
        sha, crcs = hashlib.sha256(), []
        with path.open("rb") as stream:
            while block := stream.read(_BLOCK):
                sha.update(block)
                crcs.append(zlib.crc32(block))
            return cls(path, stream.tell(), sha.hexdigest(), tuple(crcs))

    def pieces(self, start: int, length: int) -> Iterator[memoryview]:
        end = start + length
        if end > self.size:
            raise BundleError(f"{self.path} is shorter than its graph says; export the bundle again")
        try:
            with self.path.open("rb") as stream:
                for at in range(stream.seek(start - start % _BLOCK), end, _BLOCK):
                    block = stream.read(_BLOCK)
                    if zlib.crc32(block) != self.crcs[at // _BLOCK]:
                        raise BundleError(f"{self.path} changed after it was checked; try again once it is written")
                    yield memoryview(block)[max(start - at, 0) : end - at]
        except OSError as error:
            raise BundleError(f"{self.path} can no longer be read ({error.strerror}); put it back") from None

    def read_bytes(self) -> bytes:
        return b"".join(self.pieces(0, self.size))

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)


class CheckedTensor(ir.LazyTensor):
    """Read anew at each use, so that a graph holds none of its weights."""

    def __init__(self, tensor: ir.ExternalTensor, file: CheckedFile) -> None:
        start, length, dtype, shape = tensor.offset or 0, tensor.nbytes, tensor.dtype, tensor.shape

        def read() -> ir.TensorProtocol:
            data, at = np.empty(length, np.uint8), 0
            for piece in file.pieces(start, length):
                data[at : at + len(piece)] = piece
                at += len(piece)
            if dtype.bitwidth < 8:
                return ir.PackedTensor(data, dtype, shape=shape)
            return ir.Tensor(data.view(dtype.numpy()).reshape(shape.numpy()), dtype)

        super().__init__(read, dtype, shape, name=tensor.name)
        self.file, self.start = file, start


@contextmanager
def private_weights(model: ir.Model) -> Iterator[Path | None]:
    """Moves the weights that `model` still needs to a temporary folder, for a library that reads them by path.

    With a file each, those that it repacks are gone after the block, and those that it maps last while it does.
    Without room for them, they are read into memory, as the small ones are.
    """
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    with ExitStack() as stack:
        folder = None
        with suppress(OSError):
            for index, value in enumerate(values):
                tensor = value.const_value
                if not isinstance(tensor, CheckedTensor) or tensor.nbytes <= _INLINE_BYTES:
                    continue
                if folder is None:
                    work = tempfile.TemporaryDirectory(prefix="mdha-", ignore_cleanup_errors=True)
                    folder = Path(stack.enter_context(work)).resolve()
                with (folder / str(index)).open("wb") as stream:
                    stream.writelines(tensor.file.pieces(tensor.start, tensor.nbytes))
                value.const_value = ir.ExternalTensor(
                    str(index),
                    0,
                    tensor.nbytes,
                    tensor.dtype,
                    shape=tensor.shape,
                    name=value.name or "",
                    base_dir=folder,
                )
        for value in values:  # Here, as the serialiser would wrap a BundleError in an error of its own.
            if isinstance(tensor := value.const_value, CheckedTensor):
                value.const_value = tensor.raw()
                value.const_value.name = value.name
        yield folder
