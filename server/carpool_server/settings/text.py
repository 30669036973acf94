"""The `[text]` table: what a text model's repository leaves unsaid."""

from typing import Literal

from pydantic import Field, StrictBool, StrictStr

from carpool_server.settings.fields import Count, Table, Text


class TextSettings(Table):
    pooling: (
        Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"] | None
    ) = Field(
        default=None,
        description="How a text's tokens become one vector, where the repository does not say.",
    )
    normalize: StrictBool | None = Field(
        default=None,
        description="Whether embeddings are scaled to unit length. Left out, they are if the "
        "repository has a Normalize step.",
    )
    max_tokens: Count | None = Field(
        default=None,
        description="Longer texts are cut to this length. Left out, it is the repository's.",
    )
    prompts: dict[Text, StrictStr] = Field(
        default={},
        description="Prefixes that a request may ask for by name, besides the repository's: "
        '`query = "query: "`.',
    )
    default_prompt_name: Text | None = Field(
        default=None, description="The prompt for requests that name none."
    )
    precision: Literal["float32", "bfloat16"] = Field(
        default="float32",
        description="`bfloat16` is faster and less exact. It needs OpenVINO, and a processor "
        "with instructions for it.",
    )
