"""The names of a text repository's files. Discovery reads this, so it imports nothing heavy."""

from pathlib import Path

CONFIG = "config.json"
MODULES = "modules.json"
LIBRARY_CONFIG = "config_sentence_transformers.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ENCODER_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
VOCABULARIES = (
    *(TOKENIZER, "vocab.txt", "vocab.json"),
    *("sentencepiece.bpe.model", "spiece.model", "spm.model", "tokenizer.model"),
)
TOKENIZER_FILES = (
    *VOCABULARIES,
    *(TOKENIZER_CONFIG, "merges.txt", "special_tokens_map.json", "added_tokens.json"),
)
DESCRIPTIONS = (CONFIG, MODULES, LIBRARY_CONFIG, *ENCODER_CONFIGS, *TOKENIZER_FILES)
"""All that is read beside the weights and the folders of `modules.json`."""
MAIN_FILES = (WEIGHTS, WEIGHTS_INDEX, MODULES)
"""One of these stands for a model that has no ONNX file."""
ABOUT_PICKLES = "if its weights are a pytorch_model.bin, load the model and save it again"


def is_weights(name: str) -> bool:
    """One file, or the shards and their index."""
    is_shard = name.startswith("model-") and name.endswith(".safetensors")
    return is_shard or name in (WEIGHTS, WEIGHTS_INDEX)


def root_of(path: Path) -> Path:
    """The top of the repository, given its main file or an ONNX file in it."""
    is_nested = path.parent.name == "onnx" and (path.parent.parent / CONFIG).exists()
    return path.parent.parent if is_nested else path.parent


def is_in_repository(onnx_file: Path) -> bool:
    root = root_of(onnx_file)
    return (root / CONFIG).exists() and any((root / name).exists() for name in VOCABULARIES)
