"""Triton has no scalars, so its clients send one as [1], and a scalar for each row as [N, 1]."""

from carpool_batching.core.layout import Layout
from carpool_server.serving.served import ServedVersion


def without_spare_ones(layout: Layout, version: ServedVersion, signature: str) -> Layout:
    """The same data in the model's shapes. It leaves alone what the settings give a shape."""
    spec, declared = version.signature(signature).spec, version.settings.inputs

    def is_spare(name: str, shape: tuple[int, ...]) -> bool:
        own = spec.inputs.get(name)
        if own is None or own.shape not in ((), (None,)) or not spec.strict_shapes:
            return False
        is_declared = name in declared and declared[name].shape is not None
        return not is_declared and shape[len(own.shape or ()) :] == (1,)

    return tuple(t._replace(shape=t.shape[:-1]) if is_spare(t.name, t.shape) else t for t in layout)
