"""TensorFlow SavedModels. TF1 and TF2 both hold a graph with signatures, and load the same way."""

import logging
import re
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from carpool_batching import Session
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.tensorflow.graph import GraphIndex
from carpool_server.backends.tensorflow.operators import register_operators, remedy_for
from carpool_server.backends.tensorflow.session import LoadedGraph, SignatureSession

logger = logging.getLogger(__name__)

_INIT_SIGNATURE = "__saved_model_init_op"
_INTERNAL_SIGNATURES = (_INIT_SIGNATURE, "__saved_model_train_op")
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_ON_THE_CALLING_THREAD = -1


def load(path: Path, options: LoadOptions) -> dict[str, Session]:
    # The graph may keep the paths of its assets, and read them after a link has moved on.
    path = path.resolve()
    meta_graph = _read_meta_graph(path, options.tags)
    register_operators(meta_graph.graph_def)
    try:
        runtime = _start(meta_graph.graph_def, options)
        graph = LoadedGraph(runtime, GraphIndex(meta_graph.graph_def))
        _initialise(runtime, meta_graph, path)
    except tf.errors.OpError as error:
        reason = error.message.rpartition("\n\n")[2] or error.message
        if unknown := re.search("Op type not registered '(.*?)'", error.message):
            reason = f"{unknown[0]}; {remedy_for(unknown[1])}"
        raise LoadError(f"cannot load the SavedModel in {path.name}: {reason}") from error
    sessions: dict[str, Session] = {}
    problems = []
    for name, signature in sorted(meta_graph.signature_def.items()):
        if name not in _INTERNAL_SIGNATURES:
            try:
                sessions[name] = SignatureSession(graph, signature)
            except LoadError as error:
                problems.append(f"signature {name!r} cannot be served: {error}")
    if not sessions:
        raise LoadError(
            "; ".join(problems) or "the SavedModel has no signatures; save it with `signatures=`"
        )
    for problem in problems:
        logger.warning("%s: %s", path, problem)
    return sessions


def _read_meta_graph(path: Path, tags: tuple[str, ...]) -> Any:
    saved = saved_model_pb2.SavedModel()
    file = path / "saved_model.pb"
    try:
        if file.exists():
            saved.ParseFromString(file.read_bytes())
        else:
            file = file.with_suffix(".pbtxt")
            text_format.Parse(file.read_text(encoding="utf-8-sig"), saved)
    except (message.DecodeError, text_format.ParseError) as error:
        raise LoadError(f"{file.name} is not a whole SavedModel: {error}") from None
    if not saved.meta_graphs:
        raise LoadError(f"{file.name} is not a whole SavedModel: it has no graph")
    for meta_graph in saved.meta_graphs:
        if set(meta_graph.meta_info_def.tags) == set(tags):
            return meta_graph
    found = [list(meta_graph.meta_info_def.tags) for meta_graph in saved.meta_graphs]
    raise LoadError(f"the SavedModel has no graph with the tags {list(tags)}, only {found}")


def _start(graph_def: Any, options: LoadOptions) -> Any:
    config = tf.compat.v1.ConfigProto(
        allow_soft_placement=True,
        intra_op_parallelism_threads=options.intra_op_threads,
        inter_op_parallelism_threads=_ON_THE_CALLING_THREAD,
    )
    index = options.cuda_index()
    if index is None:
        config.device_count["GPU"] = 0
    elif index < (count := len(tf.config.list_physical_devices("GPU"))):
        config.gpu_options.allow_growth = True
    else:
        raise options.missing_device(f"TensorFlow {tf.__version__} sees {count} GPUs")
    for node in graph_def.node:
        node.device = "" if index is None else f"/device:GPU:{index}"
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(graph_def, name="")
    return tf.compat.v1.Session(graph=graph, config=config)


def _initialise(runtime: Any, meta_graph: Any, path: Path) -> None:
    """Restores the variables, then runs the init op, which fills tables from assets."""
    assets = _asset_feeds(meta_graph, path)
    saver = meta_graph.saver_def
    if saver.restore_op_name:
        checkpoint = path / "variables" / "variables"
        if not checkpoint.with_suffix(".index").exists():
            raise LoadError("the SavedModel's variables/variables.index is missing")
        runtime.run(saver.restore_op_name, {**assets, saver.filename_tensor_name: str(checkpoint)})
    if init_ops := _init_ops(meta_graph):
        runtime.run(init_ops, assets)


def _asset_feeds(meta_graph: Any, path: Path) -> dict[str, str]:
    assets = list(meta_graph.asset_file_def) or [
        meta_graph_pb2.AssetFileDef.FromString(packed.value)
        for packed in meta_graph.collection_def["saved_model_assets"].any_list.value
    ]
    for asset in assets:
        if not (path / "assets" / asset.filename).exists():
            raise LoadError(f"the SavedModel's assets/{asset.filename} is missing")
    return {asset.tensor_info.name: str(path / "assets" / asset.filename) for asset in assets}


def _init_ops(meta_graph: Any) -> list[str]:
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [meta_graph.signature_def[_INIT_SIGNATURE].outputs[_INIT_SIGNATURE].name]
    listed = (list(meta_graph.collection_def[key].node_list.value) for key in _INIT_COLLECTIONS)
    return next(filter(None, listed), [])
