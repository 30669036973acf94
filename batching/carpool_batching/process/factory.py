"""How a factory reaches the child: the only pickle, and it only goes from parent to child."""

import io
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, TypeAlias

from carpool_batching.core.session import Session

Factory: TypeAlias = Callable[[], Mapping[str, Session]]


class _Unpickler(pickle.Unpickler):
    """Imports the parent's main module only if the factory refers to something in it."""

    importing_main = False

    def __init__(self, file: BinaryIO, main: dict[str, str] | None) -> None:
        super().__init__(file)
        self._main = main

    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__" and self._main is not None:
            self._import_main(self._main, name)
            self._main = None
        return super().find_class(module, name)

    @staticmethod
    def _import_main(main: dict[str, str], wanted: str) -> None:
        from multiprocessing import spawn  # Here, since most children never need it.

        _Unpickler.importing_main = True
        try:
            spawn.prepare(main)
        finally:
            _Unpickler.importing_main = False
        if not hasattr(sys.modules["__main__"], wanted.partition(".")[0]):
            raise ImportError(
                f"a worker process cannot import {wanted!r} from __main__; define it in a module"
            )


def dump_factory(factory: Factory) -> bytes:
    if _Unpickler.importing_main:
        raise RuntimeError(
            "the main script starts a worker process when it is imported; "
            'put that under `if __name__ == "__main__":`'
        )
    file = io.BytesIO()
    pickle.dump((sys.argv, _locate_main()), file)
    try:
        pickle.dump(factory, file, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            "the factory of a worker process must be picklable, such as a module-level function "
            f"or a functools.partial of one: {error}"
        ) from error
    return file.getvalue()


def load_factory(file: BinaryIO) -> Factory:
    sys.argv, main = pickle.load(file)
    factory: Factory = _Unpickler(file, main).load()
    return factory


def _locate_main() -> dict[str, str]:
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return {"init_main_from_name": spec.name}
    path = getattr(main, "__file__", "<stdin>")
    return {} if path == "<stdin>" else {"init_main_from_path": path}
