"""Other projects' protocols, each in a descriptor pool of its own.

Generated modules register their messages in one pool for the whole process, where ours would clash
with those of tritonclient and TensorFlow. So each folder here is compiled to a descriptor set, and
its classes are made when it is loaded. They have the same bytes on the wire as their twins, and
cannot be mixed with them in any other way.
"""

from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass


def message_class(protocol: str, full_name: str) -> Any:
    """`protocol` is the name of a folder here."""
    return GetMessageClass(_pool(protocol).FindMessageTypeByName(full_name))


def service(protocol: str, full_name: str) -> ServiceDescriptor:
    return _pool(protocol).FindServiceByName(full_name)


@cache
def _pool(protocol: str) -> DescriptorPool:
    pool = DescriptorPool()
    descriptors = files(__name__).joinpath(f"{protocol}.binpb").read_bytes()
    for file in FileDescriptorSet.FromString(descriptors).file:
        pool.Add(file)
    return pool
