"""Bodies within the server's default limits, in the shapes that cost most. `text` generates, and `x` is stateless."""

from collections.abc import Callable

_COMPLETE, _CHAT, _INFER = "/v1/completions", "/v1/chat/completions", "/v2/models/x/infer"
_ROOM = 8 * 2**20 - 200


def _repeated(item: bytes, count: int | None = None) -> bytes:
    return b",".join([item] * (count or _ROOM // (len(item) + 1)))


def _keys(count: int) -> bytes:
    return b",".join(b'"%d":0' % key for key in range(count))


def _text(fields: bytes) -> bytes:
    return b'{"model":"text","max_tokens":1,%b}' % fields


def _tensor(item: bytes) -> bytes:
    count = _ROOM // (len(item) + 1)
    return b'{"inputs":[{"name":"x","datatype":"FP32","shape":[1,%d],"data":[%b]}]}' % (count, _repeated(item))


BODIES: dict[str, tuple[str, Callable[[], bytes]]] = {
    "keys": (_COMPLETE, lambda: _text(_keys(700_000))),
    "keys under the count": (_COMPLETE, lambda: _text(_keys(90_000))),
    "one long key": (_COMPLETE, lambda: _text(b'"%b":0' % (b"k" * _ROOM))),
    "lists": (_COMPLETE, lambda: _text(b'"prompt":[%b]' % _repeated(b"[]"))),
    "strings": (_COMPLETE, lambda: _text(b'"prompt":[%b]' % _repeated(b'"a"'))),
    "ids": (_COMPLETE, lambda: _text(b'"prompt":[%b]' % _repeated(b"0"))),
    "numbers under the count": (_COMPLETE, lambda: _text(b'"seed":[%b]' % _repeated(b"1.23456", 990_000))),
    "one long number": (_COMPLETE, lambda: _text(b'"seed":%b' % (b"9" * _ROOM))),
    "nesting": (_COMPLETE, lambda: _text(b'"prompt":%b' % (b"[" * 40_000 + b"]" * 40_000))),
    "one long prompt": (_COMPLETE, lambda: _text(b'"prompt":"%b"' % (b"a " * (_ROOM // 2)))),
    "prompts": (_COMPLETE, lambda: _text(b'"prompt":[%b]' % _repeated(b'"%b"' % (b"a " * 2000)))),
    "biases": (_COMPLETE, lambda: _text(b'"prompt":"a","logit_bias":{%b}' % _keys(90_000))),
    "schema": (_COMPLETE, lambda: _text(b'"prompt":"a","json_schema":{"enum":[%b]}' % _repeated(b"1.23456", 990_000))),
    "regex": (_COMPLETE, lambda: _text(b'"prompt":"a","regex":"%b"' % (b"a" * _ROOM))),
    "messages": (_CHAT, lambda: _text(b'"messages":[%b]' % _repeated(b'{"role":"user","content":"a"}', 4096))),
    "parts": (_CHAT, lambda: _text(b'"messages":[{"role":"user","content":[%b]}]' % _repeated(b"0", 900_000))),
    "tensor of digits": (_INFER, lambda: _tensor(b"1")),
    "tensor of floats": (_INFER, lambda: _tensor(b"0.12345678")),
    "tensor of lists": (_INFER, lambda: _tensor(b"[1]")),
    "tensors": (_INFER, lambda: b'{"inputs":[%b]}' % _repeated(b'{"data":[]}')),
}
