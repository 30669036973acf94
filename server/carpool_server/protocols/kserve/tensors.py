"""The protocol's datatypes and its raw form, which gRPC and REST share."""

from collections.abc import Sequence

from carpool_batching import InvalidInput
from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_batching.core.layout import Buffer, TensorInfo
from carpool_server.common.raw_strings import pack_strings, unpack_strings
from carpool_server.protocols.common.buffers import encoded_strings, strings_buffer
from carpool_server.protocols.kserve.errors import unsupported

_DTYPES = {
    "BOOL": "bool",
    **{
        f"{sign}INT{bits}": f"{sign.lower()}int{bits}"
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BYTES": "bytes",
}
_DATATYPES = {"string": "BYTES", **{dtype: datatype for datatype, dtype in _DTYPES.items()}}


def declared(name: str, datatype: str, shape: Sequence[int]) -> TensorInfo:
    if datatype not in _DTYPES:
        raise InvalidInput(
            f"input {name!r} has datatype {datatype[:40]!r}, expected one of {', '.join(_DTYPES)}"
        )
    return TensorInfo(name, _DTYPES[datatype], tuple(shape))


def datatype_of(name: str, dtype: str) -> str:
    if dtype not in _DATATYPES:
        raise unsupported(f"tensor {name!r} is {dtype}, for which this protocol has no datatype")
    return _DATATYPES[dtype]


def check_count(tensor: TensorInfo, count: int) -> None:
    if count != tensor.size:
        raise InvalidInput(
            f"input {tensor.name!r} has {count} values, expected {tensor.size} for shape "
            f"{list(tensor.shape)}"
        )


def from_raw(tensor: TensorInfo, data: bytes | memoryview) -> Buffer:
    if tensor.dtype not in STRING_DTYPES:
        return data
    strings, end = unpack_strings(bytes(data), tensor.size)
    if end != len(data) or len(strings) != tensor.size:
        raise InvalidInput(
            f"input {tensor.name!r} is not the {tensor.size} strings of shape "
            f"{list(tensor.shape)}, each after its length in four bytes"
        )
    return strings_buffer(strings)


def to_raw(tensor: TensorInfo, buffer: Buffer) -> Buffer:
    return pack_strings(encoded_strings(buffer)) if tensor.dtype in STRING_DTYPES else buffer
