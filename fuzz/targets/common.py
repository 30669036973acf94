"""What holds for a request in any protocol."""

from dataclasses import replace

import numpy as np

from carpool_batching import Code, Result, RunMetadata, Scheduler, SessionError
from carpool_batching.core.layout import unflatten
from carpool_batching.core.result import CloseReason
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.registry import Registry
from carpool_server.serving.served import ServedSignature, ServedVersion
from carpool_server.settings import ModelSettings

LIMIT = 2**16
GATEWAY = Gateway(Registry(), Scheduler())
VERSION = ServedVersion(name="m", number=1, backend="", settings=ModelSettings(), signatures={})
_CALLERS_FAULT = (Code.INVALID_ARGUMENT, Code.RESOURCE_EXHAUSTED, Code.UNIMPLEMENTED)


def for_no_model(inference):
    """Leaves out what has the reply look at a signature, since `VERSION` has none."""
    return inference._replace(classes={}, header=inference.header._replace(spare_ones=False))


def version_with(spec):
    return replace(VERSION, signatures={"s": ServedSignature(None, spec, "off", "")})


def attempt(decode, *arguments):
    """What `decode` returns, or None if it blames the caller in words that can be sent."""
    try:
        return decode(*arguments)
    except SessionError as error:
        if error.code not in _CALLERS_FAULT:
            raise
        error.message.encode()
        return None


def echo(layout, buffers):
    """The result of a model that gives back its inputs, which must be whole and not too large."""
    assert [len(buffer) for buffer in buffers] == [tensor.length for tensor in layout]
    assert sum(map(len, buffers)) <= LIMIT
    names = tuple(unflatten(layout, buffers))
    assert len(names) == len(layout)
    return Result(layout, buffers, names, RunMetadata(0, 0, 0, 1, 0, 0, next(iter(CloseReason))))


def contents(buffers):
    return [b.tolist() if isinstance(b, np.ndarray) else bytes(b) for b in buffers]


def decode_through_templates(new_decoder, data):
    """Decodes all but the last two bytes, which say where and how a sibling message differs.

    One decoder sees the message until it has a template, and then the sibling. It must say the
    same of both as a decoder that has seen nothing.
    """
    payload, sibling = data[:-2], bytearray(data[:-2])
    if payload:
        sibling[data[-2] * len(payload) // 256] = data[-1]
    practised, parsed = new_decoder().decode, attempt(new_decoder().decode, payload)
    if parsed:
        for _ in range(3):
            assert _meaning(attempt(practised, payload)) == _meaning(parsed)
        expected = attempt(new_decoder().decode, bytes(sibling))
        assert _meaning(attempt(practised, bytes(sibling))) == _meaning(expected)
    return parsed


def with_siblings(*messages):
    return [m.SerializeToString() + edit for m in messages for edit in (b"\x40\1", b"\xff\x80")]


def _meaning(decoded):
    if not decoded:
        return None
    question, buffers, request_id = decoded
    return getattr(question, "inference", question.header), contents(buffers), request_id
