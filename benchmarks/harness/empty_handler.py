"""A `grpc.aio` server whose `Run` parses nothing and answers nothing: the most that an ordinary
Python gRPC server can do."""

import asyncio

import grpc


async def run(request: bytes, context: grpc.aio.ServicerContext) -> bytes:
    return b""


async def serve() -> None:
    methods = {"Run": grpc.unary_unary_rpc_method_handler(run)}
    server = grpc.aio.server()
    server.add_registered_method_handlers("carpool.v1.Inference", methods)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"gRPC on 127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve())
