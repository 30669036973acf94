"""Loads a text model from its weights, or from the ONNX file in its repository."""

import logging
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from carpool_batching import Measure, Session, SessionSpec, TensorSpec
from carpool_batching.core.dtypes import Array, dtype_name
from carpool_server.backends.onnx import model as onnx
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.text import export, files
from carpool_server.backends.text.bfloat16 import Bfloat16Session
from carpool_server.backends.text.heads import Classification, Embedding
from carpool_server.backends.text.reader import Reader
from carpool_server.backends.text.repository import Repository, read_repository
from carpool_server.backends.text.sentences import SENTENCES
from carpool_server.backends.text.session import Encoder, TextSession
from carpool_server.backends.text.spec import TextSpec
from carpool_server.backends.text.tokenizer import Tokenizer
from carpool_server.common.cache import default_cache_dir
from carpool_server.settings import TextSettings

logger = logging.getLogger(__name__)

# The tokens that keep one thread, or a GPU, fully busy. A larger run only makes others wait.
_TOKENS_PER_THREAD, _TOKENS_PER_GPU = 256, 8192
_PIECES_PER_RUN = 4
_SENTENCES_COMPARED = 16
# Attention still pays for it.
_COST_OF_SKIPPED_PADDING = 1 / 6


class _Runs(NamedTuple):
    piece_tokens: int
    padding_cost: float


def load(path: Path, options: LoadOptions) -> dict[str, Session]:
    repository = _repository(path, options)
    with _conversion(path, repository, options) as made:
        reader = _reader(repository, made)
        file = _onnx_file(path, made, options)
        if file.exists():
            transformer = onnx.load_transformer(file, options, is_ours=file != path)
        else:
            transformer = _in_pytorch(repository, made, options)
        encoder = Encoder(transformer, repository.head, repository.pad_id)
        note = "" if file.exists() else "It runs in PyTorch, since it cannot be exported to ONNX."
        if options.text and options.text.precision == "bfloat16":
            if not file.exists():
                raise LoadError("text.precision is for a model that can be exported to ONNX")
            exact, rough = encoder, Bfloat16Session(file, transformer.spec, options)
            encoder = Encoder(rough, repository.head, repository.pad_id)
            note = _error_of(encoder, exact, reader)
    return {repository.task: _session(repository, reader, encoder, _runs(file, options), note)}


def load_beside(path: Path, options: LoadOptions, transformer: Session) -> dict[str, Session]:
    """The text signature of an ONNX file that goes on taking token ids too."""
    repository = _repository(path, options)
    with _conversion(path, repository, options) as made:
        reader = _reader(repository, made)
    encoder = Encoder(transformer, repository.head, repository.pad_id)
    return {repository.task: _session(repository, reader, encoder, _runs(path, options), "")}


def describe(path: Path, options: LoadOptions, plain: SessionSpec) -> SessionSpec:
    """What a worker process has loaded, with the tokeniser that its queue and routes need."""
    repository = _repository(path, options)
    with _conversion(path, repository, options) as made:
        reader, runs = _reader(repository, made), _runs(_onnx_file(path, made, options), options)
    return _spec(repository, reader, dict(plain.outputs), runs, plain.note)


def _repository(path: Path, options: LoadOptions) -> Repository:
    return read_repository(files.root_of(path), options.text or TextSettings())


def _conversion(
    path: Path, repository: Repository, options: LoadOptions
) -> AbstractContextManager[Path]:
    """The folder that has the tokeniser, and the export if there is to be one."""
    folder = repository.folder
    if not any((folder / name).exists() for name in files.VOCABULARIES):
        raise LoadError(f"it has no {files.TOKENIZER}, nor a vocabulary such as vocab.txt")
    wanted = export.TOKENIZER_ONLY
    if path.name in files.MAIN_FILES:
        wanted = export.STATES if repository.task == "embed" else export.SCORES
        if not any(files.is_weights(file.name) for file in folder.iterdir()):
            raise LoadError(
                f"it has neither {files.WEIGHTS} nor onnx/model.onnx; {files.ABOUT_PICKLES}"
            )
    elif (folder / files.TOKENIZER).exists():
        return nullcontext(folder)
    title = repository.hub_name or options.name or folder.name
    return export.converted(repository, wanted, options.cache_dir or default_cache_dir(), title)


def _onnx_file(path: Path, made: Path, options: LoadOptions) -> Path:
    """It is missing if the export failed."""
    if path.name not in files.MAIN_FILES:
        return path
    is_exact = not options.text or options.text.precision == "float32"
    unpadded = made / export.UNPADDED_FILE
    suits = options.device == "cpu" and is_exact and unpadded.exists()
    return unpadded if suits else made / export.ONNX_FILE


def _runs(file: Path, options: LoadOptions) -> _Runs:
    if options.device != "cpu":
        return _Runs(_TOKENS_PER_GPU, 1.0)
    padding_cost = _COST_OF_SKIPPED_PADDING if file.name == export.UNPADDED_FILE else 1.0
    return _Runs(_TOKENS_PER_THREAD * options.intra_op_threads, padding_cost)


def _reader(repository: Repository, folder: Path) -> Reader:
    try:
        definition = (folder / files.TOKENIZER).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise LoadError(f"cannot read {files.TOKENIZER}: {error}") from None
    return Reader(repository, Tokenizer(definition, repository.max_tokens, repository.lower_case))


def _in_pytorch(repository: Repository, made: Path, options: LoadOptions) -> Session:
    from carpool_server.backends.text import pytorch

    why = (made / export.WHY_NOT).read_text("utf-8")
    logger.warning("Model %s runs in PyTorch, since its export failed: %s", options.name, why)
    return pytorch.load(repository.folder, repository.task != "embed", options)


def _examples(reader: Reader) -> dict[str, tuple[str, ...]]:
    required = [name for name, spec in reader.inputs().items() if not spec.optional]
    return {name: SENTENCES[place:] + SENTENCES[:place] for place, name in enumerate(required)}


def _answers(encoder: Encoder, reader: Reader, count: int) -> dict[str, Array]:
    feeds = {name: np.array(texts[:count], object) for name, texts in _examples(reader).items()}
    return encoder.run(list(reader.rows(feeds, {})))


def _error_of(rough: Encoder, exact: Encoder, reader: Reader) -> str:
    got, wanted = (_answers(each, reader, _SENTENCES_COMPARED) for each in (rough, exact))
    name = next(name for name, x in wanted.items() if x.dtype.kind == "f")
    return (
        f"In bfloat16, {name!r} differs from float32 by up to "
        f"{np.abs(got[name] - wanted[name]).max():.1e} on {_SENTENCES_COMPARED} sentences."
    )


def _session(
    repository: Repository, reader: Reader, encoder: Encoder, runs: _Runs, note: str
) -> TextSession:
    try:
        answers = _answers(encoder, reader, 1)
    except Exception as error:
        raise LoadError(f"its tokeniser, transformer and head do not fit: {error}") from error
    outputs = {n: TensorSpec(dtype_name(x), (None, *x.shape[1:])) for n, x in answers.items()}
    spec = _spec(repository, reader, outputs, runs, note)
    return TextSession(spec, encoder, _PIECES_PER_RUN * runs.piece_tokens)


def _spec(
    repository: Repository,
    reader: Reader,
    outputs: dict[str, TensorSpec],
    runs: _Runs,
    note: str,
) -> TextSpec:
    head, pooling = repository.head, ""
    labels: tuple[str, ...] = ()
    if isinstance(head, Embedding):
        pooling = "+".join(head.modes)
    elif isinstance(head, Classification):
        labels = tuple(head.labels)
    else:
        labels = (head.label,)
    return TextSpec(
        reader.inputs(),
        outputs,
        examples=_examples(reader),
        class_names={"probabilities": labels} if repository.task == "classify" else {},
        note=note,
        measure=Measure(reader.lengths, *runs),
        reader=reader,
        task=repository.task,
        hub_name=repository.hub_name,
        labels=labels,
        pooling=pooling,
    )
