"""The `[graph]` table, which makes a model a pipeline of other served models.

Every key has a default, so that `--config` can override one alone. Whether the parts fit together
is checked on loading, when the nodes' signatures are known.
"""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from carpool_server.settings.fields import Dtype, Name, Shape, Table, Text, Version


def _names_alone(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list):
        return value
    if not all(isinstance(name, str) for name in names):
        raise ValueError("expected a list of names, or a table with a key for each argument")
    return {name: {} for name in names}


def _source(value: Any) -> Any:
    if isinstance(value, dict):
        raise ValueError("expected a string; a name with dots needs quotes around it")
    if not isinstance(value, str):
        raise ValueError(
            'expected an argument or "NODE.OUTPUT"; put a constant in [attrs] and write '
            '"attrs.NAME" here'
        )
    return value


class _Typed(Table):
    short_for: ClassVar[str]
    """The key that a string in place of the table stands for."""

    dtype: Dtype | None = Field(
        default=None, description="The type of the elements. Left out, the nodes decide."
    )
    shape: Shape | None = Field(
        default=None,
        description="The size of each dimension; -1 is free. Left out, the nodes decide.",
    )

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, value: Any) -> Any:
        if isinstance(value, dict) and value and cls.model_fields.keys().isdisjoint(value):
            raise ValueError(
                f"expected any of {', '.join(cls.model_fields)}, got {next(iter(value))!r}; a name "
                "with dots needs quotes around it"
            )
        return {cls.short_for: value} if isinstance(value, str) else value


class ArgumentSettings(_Typed):
    short_for = "dtype"

    optional: StrictBool = Field(
        default=False,
        description="Whether callers may leave it out. The inputs that it feeds must be optional.",
    )


class ResultSettings(_Typed):
    short_for = "source"

    source: Text | None = Field(default=None, description="`NODE.OUTPUT`, or an argument.")


class NodeSettings(Table):
    model: Name | None = Field(
        default=None, description="The served model to call. Left out, it is the node's name."
    )
    version: Version | None = Field(
        default=None, description="The version to call. Left out, it follows the model's default."
    )
    label: Name | None = Field(
        default=None, description="A label of the version to call, in place of `version`."
    )
    signature: Text | None = Field(
        default=None, description="The signature to call, for a model that has several."
    )
    inputs: dict[Text, Annotated[Text, BeforeValidator(_source)]] = Field(
        default={},
        description="Where each of the model's inputs comes from: an argument, `NODE.OUTPUT` or "
        "`attrs.NAME`.",
    )


class GraphSettings(Table):
    arguments: Annotated[dict[Text, ArgumentSettings], BeforeValidator(_names_alone)] = Field(
        default={},
        description='What callers send. `text = "string"` gives only the dtype, and '
        '`arguments = ["text"]` only the names.',
    )
    nodes: dict[Text, NodeSettings] = Field(
        default={}, description="One call to a served model. A node's name has no dots."
    )
    results: dict[Text, ResultSettings] = Field(
        default={},
        description='What callers get. `label = "classifier.label"` gives only the source.',
    )
