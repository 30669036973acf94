"""Loading a model file as the server does, for the tests of the backends."""

import textwrap

import pytest

from carpool_server.backends import DEFAULT_SIGNATURE, LoadError, LoadOptions, backend_for


def load_all(path, **options):
    return backend_for(path).load(path, LoadOptions(**options))


def load(path, **options):
    return load_all(path, **options)[DEFAULT_SIGNATURE]


def load_error(path, **options):
    with pytest.raises(LoadError) as caught:
        load_all(path, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def described(tensors):
    return {name: str(spec) for name, spec in tensors.items()}


def write_source(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path
