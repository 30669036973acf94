"""One module for each decoder, which is called directly, with no server.

A module has `SEEDS`, inputs that are valid, and `check(data)`, which says whether the decoder
accepted them. `check` raises if the decoder raised anything but its documented error, or gave
something that cannot be right. Nothing here needs atheris, so `make test` runs them too.
"""

NAMES = (
    "native",
    "kserve_grpc",
    "kserve_rest",
    "kserve_generate",
    "tf_serving_grpc",
    "tf_serving_rest",
    "json_templates",
    "files",
    "text",
    "tokens",
    "trace_parent",
    "tables",
)
