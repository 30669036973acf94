"""The packages whose operators TF Serving has built in, and TensorFlow has not."""

import importlib
import importlib.util
import re
from typing import Any

from tensorflow.python.framework import op_def_registry

from carpool_server.backends.options import LoadError

_PACKAGES = {
    "tensorflow_text": re.compile(
        r"TFText>|TfSentencepiece|Sentencepiece|FastBertNormalize|FastWordpiece|FastSentencepiece"
        r"|.*Tokenize(r|WithOffsets|rFromLogits)|.*Tokenize$|Wordpiece|RegexSplit|CaseFoldUTF8"
        r"|NormalizeUTF8|CoerceToStructurallyValidUTF8|FindSourceOffsets|SentenceFragments"
        r"|ConstrainedSequence|MaxSpanningTree|RougeL"
    ),
    "tensorflow_decision_forests": re.compile("SimpleML"),
}


def register_operators(graph_def: Any) -> None:
    """Imports a package only for a graph that uses it, since that takes seconds."""
    functions = graph_def.library.function
    nodes = (*graph_def.node, *(node for function in functions for node in function.node_def))
    used = {node.op for node in nodes} - {function.signature.name for function in functions}
    for operator in sorted(used):
        module = _package_of(operator)
        if module and op_def_registry.get(operator) is None and importlib.util.find_spec(module):
            try:
                importlib.import_module(module)
            except Exception as error:
                raise LoadError(
                    f"the operator {operator} needs {module}, which cannot be imported; install "
                    f"the release that goes with this TensorFlow ({error})"
                ) from error


def remedy_for(operator: str) -> str:
    if module := _package_of(operator):
        package = module.replace("_", "-")
        return f"pip install {package}, in the release that goes with this TensorFlow"
    return "list its module in `imports`"


def _package_of(operator: str) -> str | None:
    return next((module for module, names in _PACKAGES.items() if names.match(operator)), None)
