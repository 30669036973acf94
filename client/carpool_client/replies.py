"""The replies of a streaming call, from the first, which came with the call itself."""

from collections.abc import AsyncGenerator, Generator
from typing import Any

import grpc

from carpool_client import forking
from carpool_client.errors import error_of
from carpool_client.results import Outputs, read_outputs


def replies(reply: Any, call: Any) -> Generator[Outputs, None, None]:
    forking.busy.add(call)
    try:
        while reply is not None:
            yield read_outputs(reply)
            reply = next(call, None)
    except grpc.RpcError as error:
        raise error_of(error) from None
    finally:
        call.cancel()
        forking.busy.discard(call)


async def async_replies(reply: Any, call: Any) -> AsyncGenerator[Outputs, None]:
    try:
        while reply:
            yield read_outputs(reply)
            reply = await call.read()
    except grpc.aio.AioRpcError as error:
        raise error_of(error) from None
    finally:
        call.cancel()
