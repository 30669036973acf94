"""What a repository says is to be done around its transformer. Nothing is guessed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple, TypeAlias

from carpool_server.backends.options import LoadError
from carpool_server.backends.text import files
from carpool_server.backends.text.config import Config, read_json
from carpool_server.backends.text.heads import (
    Classification,
    Dense,
    Embedding,
    Head,
    Normalize,
    Reranking,
    Step,
    activation,
)
from carpool_server.settings import TextSettings

Task: TypeAlias = Literal["embed", "rerank", "classify"]

# The old layout's flags, in the order in which their results are joined.
_POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
# These count positions from just past the padding token's id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")
# transformers writes 1e30 for a tokeniser that has no limit.
_NO_LIMIT = 10**9


@dataclass(frozen=True, kw_only=True)
class Repository:
    task: Task
    folder: Path
    """Of the transformer and its tokeniser."""
    hub_name: str
    """`owner/repository`, where the path shows it."""
    head: Head
    max_tokens: int
    pad_id: int
    lower_case: bool
    cuts_left: bool
    prompts: Mapping[str, str]
    default_prompt: str


class _Module(NamedTuple):
    kind: str
    folder: Path


def read_repository(root: Path, settings: TextSettings) -> Repository:
    modules = _modules(root)
    folder = modules[0].folder
    config = Config.read(root, folder / files.CONFIG)
    library = Config.read(root, root / files.LIBRARY_CONFIG, optional=True)
    tokenizer = Config.read(root, folder / files.TOKENIZER_CONFIG, optional=True)
    name = next((n for n in files.ENCODER_CONFIGS if (folder / n).exists()), None)
    encoder = Config.read(root, folder / (name or files.ENCODER_CONFIGS[0]), optional=True)
    _refuse_the_unknown(encoder, library)
    architectures = map(str, config.get("architectures", list, []))
    classifies = any(each.endswith("ForSequenceClassification") for each in architectures)
    head: Head
    if len(modules) == 1 and classifies and not settings.pooling:
        head = _scoring(config, library)
    else:
        head = _embedding(root, modules[1:], config, library, settings)
    prompts, default_prompt = _prompts(library, settings)
    hub_names = re.findall(r"/models--([^/]+?)--([^/]+)", root.as_posix())
    return Repository(
        task=head.task,
        folder=folder,
        hub_name="/".join(hub_names[-1]) if hub_names else "",
        head=head,
        max_tokens=_max_tokens(config, encoder, tokenizer, settings),
        pad_id=max(0, config.get("pad_token_id", int, 0)),
        lower_case=encoder.get("do_lower_case", bool, False),
        cuts_left=tokenizer.get("truncation_side", str, "right") == "left",
        prompts=prompts,
        default_prompt=default_prompt,
    )


def _modules(root: Path) -> list[_Module]:
    if not (root / files.MODULES).exists():
        return [_Module("Transformer", root)]
    listed = read_json(root / files.MODULES, files.MODULES)
    if not isinstance(listed, list) or not listed:
        raise LoadError(f"{files.MODULES} should be a list of steps")
    modules = []
    for place, entry in enumerate(listed):
        step = Config.of(f"{files.MODULES}: step {place}", entry)
        kind, path = step.get("type", str, ""), PurePosixPath(step.get("path", str, ""))
        known = (("Transformer",), ("Pooling",), ("Dense", "Normalize"))[min(place, 2)]
        if not kind.startswith("sentence_transformers.") or kind.split(".")[-1] not in known:
            raise LoadError(
                f"{step.name} is {kind!r}; Carpool runs a Transformer, a Pooling, and then Dense "
                "and Normalize steps, so load this one from a model.py"
            )
        if path.is_absolute() or ".." in path.parts or "\0" in str(path):
            raise LoadError(f"{step.name} has the path {str(path)!r}, outside the model's folder")
        modules.append(_Module(kind.split(".")[-1], root / path))
    return modules


def _refuse_the_unknown(encoder: Config, library: Config) -> None:
    """Each of these would change the answers, were it ignored."""
    task = encoder.get("transformer_task", str, "feature-extraction")
    kind = library.get("model_type", str, "SentenceTransformer")
    text = encoder.table("modality_config").table("text")
    unknown = {
        f"transformer_task = {task!r}": task
        not in ("feature-extraction", "sequence-classification"),
        f"model_type = {kind!r}": kind not in ("SentenceTransformer", "CrossEncoder"),
        "modality_config": text.get("method_output_name", str, "logits")
        not in ("last_hidden_state", "logits")
        or "message" in encoder.table("modality_config").values,
        **{
            key: bool(encoder.values.get(key))
            for key in ("processing_kwargs", "model_args", "tokenizer_args", "config_args")
        },
    }
    if found := next((what for what, is_set in unknown.items() if is_set), None):
        raise LoadError(
            f"the repository sets {found}, which Carpool does not follow; load it from a model.py"
        )


def _scoring(config: Config, library: Config) -> Reranking | Classification:
    names = config.table("id2label")
    count = len(names.values) or config.get("num_labels", int, 2)
    if count == 1:
        declared = (
            library.get("activation_fn", str, "")
            or config.table("sentence_transformers").get("activation_fn", str, "")
            or config.get("sbert_ce_default_activation_function", str, "torch.nn.Sigmoid")
        )
        return Reranking(names.get("0", str, "LABEL_0"), activation(declared, config.name))
    if not 1 < count < 2**20 or (names.values and set(names.values) != set(map(str, range(count)))):
        raise LoadError(f"{config.name}: id2label should name each label, counting from 0")
    problem = config.get("problem_type", str, "")
    if problem == "regression":
        raise LoadError(
            f"{config.name} has problem_type 'regression' with {count} outputs, which are no "
            "probabilities; load it from a model.py"
        )
    labels = tuple(names.get(str(index), str, f"LABEL_{index}") for index in range(count))
    return Classification(labels, independent=problem == "multi_label_classification")


def _embedding(
    root: Path, modules: Sequence[_Module], config: Config, library: Config, settings: TextSettings
) -> Embedding:
    file = modules[0].folder / files.CONFIG if modules else None
    pooling = Config.read(root, file) if file and file.exists() else None
    modes = _pooling_modes(pooling) if pooling else ()
    if modes and settings.pooling and modes != (settings.pooling,):
        raise LoadError(
            f"text.pooling is {settings.pooling!r}, but the model was trained with "
            f"{' and '.join(modes)} pooling, as its repository says; remove the setting"
        )
    if not modes and not settings.pooling:
        lacking = file.relative_to(root) if file else files.MODULES
        kind = ", ".join(map(str, config.get("architectures", list, []))) or "model"
        raise LoadError(
            f"this {kind} is no sequence classifier, and has no {lacking} to say how its tokens "
            'are pooled; to embed with it, set pooling under [text], such as "mean" or "cls"'
        )
    steps: list[Step] = [
        Dense.read(root, module.folder) if module.kind == "Dense" else Normalize()
        for module in modules[1:]
    ]
    if settings.normalize is not None:
        steps = steps[:-1] if steps and isinstance(steps[-1], Normalize) else steps
        steps += [Normalize()] * settings.normalize
    return Embedding(
        modes or (str(settings.pooling),),
        pools_prompt=pooling.get("include_prompt", bool, True) if pooling else True,
        steps=tuple(steps),
        width=max(0, library.get("truncate_dim", int, 0)) or None,
    )


def _pooling_modes(pooling: Config) -> tuple[str, ...]:
    given = pooling.values.get("pooling_mode")
    if given is None:
        flags = _POOLING_FLAGS.items()
        given = [mode for mode, flag in flags if pooling.get(f"pooling_mode_{flag}", bool, False)]
    modes = tuple(map(str, given if isinstance(given, list) else [given])) or ("mean",)
    if unknown := [mode for mode in modes if mode not in _POOLING_FLAGS]:
        raise LoadError(
            f"{pooling.name} has the pooling_mode {unknown[0]!r:.60}; Carpool knows "
            + ", ".join(_POOLING_FLAGS)
        )
    return modes


def _prompts(library: Config, settings: TextSettings) -> tuple[dict[str, str], str]:
    table = library.table("prompts")
    prompts = {name: table.get(name, str, "") for name in table.values} | dict(settings.prompts)
    name = settings.default_prompt_name or library.get("default_prompt_name", str, "")
    if name and name not in prompts:
        raise LoadError(f"default_prompt_name is {name!r}; add that to prompts under [text]")
    return prompts, prompts.get(name, "")


def _max_tokens(config: Config, encoder: Config, tokenizer: Config, settings: TextSettings) -> int:
    positions = config.get("max_position_embeddings", int, 0) or config.get("n_positions", int, 0)
    if config.get("model_type", str, "") in _OFFSET_POSITIONS:
        positions -= config.get("pad_token_id", int, 1) + 1
    most = positions if positions > 0 else _NO_LIMIT
    if settings.max_tokens and settings.max_tokens > most:
        raise LoadError(f"text.max_tokens is {settings.max_tokens}, but the model takes {most}")
    declared = (
        settings.max_tokens
        or encoder.get("max_seq_length", int, 0)
        or tokenizer.get("model_max_length", int, _NO_LIMIT)
    )
    if not 0 < min(declared, most) < _NO_LIMIT:
        raise LoadError(
            "the repository does not say how long a text may be; set max_tokens under [text]"
        )
    return min(declared, most)
