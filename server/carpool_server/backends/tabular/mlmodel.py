"""What an MLflow folder's `MLmodel` says. Reading it runs nothing, and needs no MLflow."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from carpool_server.backends.options import LoadError

_OWN_FILES = {"sklearn": "pickled_model", "xgboost": "data", "lightgbm": "data"}
_BOOSTER_SUFFIXES = {"xgboost": (".ubj", ".json", ".xgb"), "lightgbm": (".lgb", ".txt")}


@dataclass(frozen=True)
class MlModel:
    folder: Path
    fields: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            fields = yaml.safe_load(file.read_bytes())
        except (OSError, yaml.YAMLError, RecursionError) as error:
            raise LoadError(f"cannot read {file}: {error}") from None
        flavors = fields.get("flavors") if isinstance(fields, dict) else None
        if not isinstance(flavors, dict) or not all(isinstance(f, dict) for f in flavors.values()):
            raise LoadError(f"{file} has no `flavors`, so MLflow did not write it")
        return cls(file.parent, fields)

    @property
    def flavor(self) -> str | None:
        """The library whose own file it holds. Any other model needs MLflow itself."""
        return next((name for name in _OWN_FILES if name in self.fields["flavors"]), None)

    @property
    def file(self) -> Path:
        assert self.flavor
        return self.inside(self.detail(_OWN_FILES[self.flavor]))

    @property
    def is_booster(self) -> bool:
        suffixes = _BOOSTER_SUFFIXES.get(self.flavor or "", ())
        return bool(suffixes) and self.file.suffix in suffixes

    @property
    def method(self) -> str:
        return str(self.fields["flavors"].get("python_function", {}).get("predict_fn", "predict"))

    @property
    def inputs(self) -> list[dict[str, Any]]:
        return list(json.loads((self.fields.get("signature") or {}).get("inputs") or "[]"))

    @property
    def example(self) -> dict[str, list[Any]]:
        """Its input example by column, if that is a table."""
        saved = self.fields.get("saved_input_example_info") or {}
        if saved.get("pandas_orient") != "split":
            return {}
        if not (file := self.inside(saved["artifact_path"])).is_file():
            return {}
        table = json.loads(file.read_bytes())
        names = map(str, table.get("columns", ()))
        return {name: [row[n] for row in table["data"]] for n, name in enumerate(names)}

    def detail(self, key: str) -> Any:
        return self.fields["flavors"][self.flavor or "python_function"].get(key)

    def inside(self, name: object) -> Path:
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise LoadError(f"MLmodel names the file {name!r}, expected one in its own folder")
        return self.folder / name
