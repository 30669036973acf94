"""Each connection takes a file descriptor, and one port's callers must not take the last ones."""

import contextlib
import resource

# What Linux allows by default. Some programs that a model starts loop over every possible one.
_AMPLE = 2**20
_MOST_RESERVED = 256


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _AMPLE if hard == resource.RLIM_INFINITY else min(hard, _AMPLE)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # A sandbox may forbid it.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def descriptors_for_a_port() -> int:
    """The rest are for models, workers, the token files and the other port."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _AMPLE if soft == resource.RLIM_INFINITY else soft - min(soft // 4, _MOST_RESERVED)
