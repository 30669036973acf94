"""Tells a model file, a model folder and a repository apart, and finds the models in each.

It goes by names, but for the files that only may be tabular models.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from carpool_server.backends import (
    BOOSTER_SUFFIXES,
    FORMATS,
    MLMODEL,
    MODEL_SUFFIXES,
    PICKLE_SUFFIXES,
    SAVED_MODEL_FILES,
)
from carpool_server.common.names import NAME_RULE, name_from
from carpool_server.models.discovery import formats, text_files
from carpool_server.models.discovery.found import (
    Fault,
    FoundModel,
    FoundVersion,
    Problem,
    Scan,
    by_name,
    unreadable,
)
from carpool_server.models.discovery.lookalikes import is_surely_a_model, without_lookalikes
from carpool_server.models.discovery.model_file import (
    HUB_CONFIG,
    HUB_ROOT,
    is_hub_repository,
    locate,
)
from carpool_server.models.discovery.permit import Permit, Power
from carpool_server.models.discovery.settings_files import (
    SETTINGS_FILE,
    TRITON_CONFIG,
    among,
    files_in,
    misplaced,
    toml_names,
)
from carpool_server.models.discovery.tree import (
    Listing,
    Tree,
    is_file,
    split,
    split_suffix,
)

_VERSION = re.compile(r"0*[0-9]{1,18}")

Permits = Callable[[str], Permit]
"""Gives the permit of the model with a name."""


class Finder:
    """Looks at one source, again and again.

    A folder that has been a repository stays one while it holds a model, so that a file dropped
    at its top by mistake cannot turn it into a single model and unload the rest.
    """

    def __init__(
        self, tree: Tree, path: str, name: str | None, permits: Permits | None = None
    ) -> None:
        self._permits = permits or (lambda _: Permit())
        self._notes: dict[str, list[str]] = defaultdict(list)
        self._tree = tree
        self._path = path
        self._name = name
        self._was_repository = False
        self._paths: dict[str, Path] = {}
        self._earlier_paths: dict[str, Path] = {}

    def find(self) -> Scan:
        self._earlier_paths, self._paths = self._paths, {}
        self._notes.clear()
        try:
            if self._tree.is_folder(self._path):
                models = self._models_in(self._path)
            else:
                models = [self._file_model(self._path)]
        except OSError as error:
            return Scan(problem=unreadable(self._path, error))
        if not models:
            return Scan(problem=Problem(Fault.EMPTY, f"there are no models in {self._path!r}"))
        return Scan(by_name(map(self._with_notes, models)))

    def _with_notes(self, model: FoundModel) -> FoundModel:
        notes = self._notes.get(model.name)
        return replace(model, notes=tuple(dict.fromkeys(notes))) if notes else model

    def _list(self, folder: str) -> Listing:
        return without_lookalikes(self._tree, folder, self._tree.list(folder))

    def _models_in(self, folder: str) -> list[FoundModel]:
        listing = self._list(folder)
        if self._was_repository and _any_servable(members := self._members(folder, listing)):
            return members
        itself = self._top_folder_model(folder, listing)
        has_versions = _is_numbered(itself) and _any_servable([itself])
        if has_versions and not _is_tabular(itself):
            return [itself]
        members = self._members(folder, listing)
        if has_versions and not _any_servable([m for m in members if not _is_tabular(m)]):
            return [itself]
        if not self._is_repository(folder, listing, itself, members):
            return [itself]
        if self._name:
            message = f"{folder!r} is a repository of models, and a name can be given to only one"
            return [FoundModel(self._name, Path(folder), problem=Problem(Fault.BAD_NAME, message))]
        self._was_repository = _any_servable(members)
        return members

    def _is_repository(
        self, folder: str, listing: Listing, itself: FoundModel, members: list[FoundModel]
    ) -> bool:
        """Weighs a folder as one model, `itself`, against the `members` that it would have."""
        others = [model for model in members if not _is_tabular(model)]
        if any(map(_has_usual_versions, others)):
            return True
        if MLMODEL in listing.files and not _any_servable(others):
            return False
        listing = formats.narrowed(listing, itself.permit.allows)
        if formats.choose_generic(listing) or is_hub_repository(folder, listing):
            return False
        if text_files.main_file(listing):
            return False
        has_own = any(version.path for version in itself.versions.values())
        if any(map(_has_usual_versions, members)) and (_is_tabular(itself) or not has_own):
            return True
        is_named = any(formats.is_tabular(n) and formats.is_generic(n) for n in listing.files)
        if is_named and _is_tabular(itself) and not _any_servable(others):
            return False
        if self._name or itself.settings_file or itself.triton_config:
            in_folders = [model for model in members if model.path.name in listing.folders]
            if _is_tabular(itself) and not self._name:
                return _any_servable([model for model in in_folders if model in others])
            return not itself.versions and _any_servable(in_folders)
        if _any_servable(members) or not itself.versions or any(map(_is_numbered, members)):
            return _any_servable(members) or not any(map(_is_untrusted, itself.versions.values()))
        return False

    def _top_folder_model(self, folder: str, listing: Listing) -> FoundModel:
        """The source's own folder as a model. It may be one version of a model: `minilm/3`."""
        parent, entry = split(folder)
        if _VERSION.fullmatch(entry):
            version = self._version(self._name or self._folder_name(parent), folder, True, listing)
            if version.path or _is_untrusted(version):
                return self._lone_version_model(folder, folder, version)
        name = self._name or self._folder_name(folder)
        return self._folder_model(name, folder, listing, is_model=bool(self._name))

    def _members(self, repository: str, listing: Listing) -> list[FoundModel]:
        members = []
        for entry in listing.folders:
            folder = f"{repository}/{entry}"
            try:
                inner = self._tree.list(folder)
            except OSError as error:
                members.append(self._model(entry, folder, unreadable(folder, error)))
                continue
            meant = without_lookalikes(self._tree, folder, inner)
            model = self._folder_model(entry, folder, meant, is_model=False)
            # A folder that holds only other things, such as docs/, is not meant as a model.
            is_stray = _is_empty(model) and (inner.files or inner.folders)
            if model.settings_file or model.triton_config or not is_stray:
                members.append(model)
        return self._without_strays(members + self._loose_models(repository, listing), listing)

    def _without_strays(self, members: list[FoundModel], listing: Listing) -> list[FoundModel]:
        """Other kinds of model keep pickles near them, which must not be run or take a name."""
        taken = {model.name for model in members if _paths(model) and not _is_tabular(model)}

        def is_stray(model: FoundModel) -> bool:
            is_loose = model.path.name in listing.files
            file = model.path if is_loose else next(iter(_paths(model)), None)
            if file is None or not formats.is_tabular(file.name):
                return False
            if is_loose and model.name in taken:
                return True
            is_meant = _is_numbered(model) or model.settings_file or model.triton_config
            if is_meant or formats.is_generic(file.name) or not taken:
                return False
            return not is_surely_a_model(self._tree, file)

        return [model for model in members if not is_stray(model)]

    def _loose_models(self, repository: str, listing: Listing) -> list[FoundModel]:
        models = []
        for entry in formats.loose_models(listing.files):
            path, stem = f"{repository}/{entry}", split_suffix(entry)[0]
            tomls = self._settings_among(stem, repository, listing, *toml_names(stem))
            version = FoundVersion(
                self._as_path(repository), self._as_path(path), owns_folder=False
            )
            if not (permit := self._permits(name := name_from(stem) or stem)).allows(entry):
                refusal = permit.refusal(repr(path), name)
                if f"{stem}.onnx" in listing.files:
                    self._notes[name].append(f"'{stem}.onnx' is served, since {refusal}")
                    continue
                version = replace(version, path=None, problem=Problem(Fault.UNTRUSTED, refusal))
            models.append(
                self._model(stem, path, {1: version}, *[f"{repository}/{t}" for t in tomls])
            )
        return models

    def _folder_model(self, name: str, folder: str, listing: Listing, is_model: bool) -> FoundModel:
        tomls = self._settings_among(name, folder, listing, SETTINGS_FILE, *toml_names(name))
        configs = self._settings_among(name, folder, listing, TRITON_CONFIG)
        triton = f"{folder}/{configs[0]}" if configs else None
        versions = self._numbered_versions(name, folder, listing)
        refused = {n: version for n, version in versions.items() if _is_untrusted(version)}
        if all(_is_empty(version) for n, version in versions.items() if n not in refused):
            version = self._version(name, folder, bool(is_model or tomls or triton), listing)
            if version.path or not (refused or _is_empty(version)):
                versions = refused | {1: version}
                if version.path:
                    tomls += self._settings_among(
                        name, folder, listing, f"{version.path.stem}.toml"
                    )
        return self._model(name, folder, versions, *[f"{folder}/{t}" for t in tomls], triton=triton)

    def _settings_among(self, title: str, folder: str, listing: Listing, *names: str) -> list[str]:
        found = among(listing, *names)
        self._notes[name_from(title) or title] += [
            f"in {folder!r}, {other!r} is ignored in favour of {found[0]!r}" for other in found[1:]
        ]
        return found

    def _numbered_versions(
        self, name: str, folder: str, listing: Listing
    ) -> dict[int, FoundVersion]:
        spellings = defaultdict(list)
        for entry in listing.folders:
            if _VERSION.fullmatch(entry):
                spellings[int(entry)].append(entry)
        versions = {}
        for number, entries in sorted(spellings.items()):
            first = f"{folder}/{entries[0]}"
            if len(entries) == 1:
                versions[number] = self._version(name, first, any_script=True)
                continue
            message = f"{' and '.join(entries)} in {folder!r} are the same version; keep one"
            versions[number] = FoundVersion(
                self._as_path(first), problem=Problem(Fault.AMBIGUOUS, message)
            )
        return versions

    def _version(
        self, title: str, folder: str, any_script: bool, listing: Listing | None = None
    ) -> FoundVersion:
        try:
            listing = listing or self._list(folder)
        except OSError as error:
            return FoundVersion(self._as_path(folder), problem=unreadable(folder, error))
        found = locate(self._tree, folder, listing, any_script)
        permit = self._permits(name := name_from(title) or title)
        if _VERSION.fullmatch(split(folder)[1]):
            self._notes[name] += misplaced(folder, listing)
        if permit.most < Power.PYTHON:
            unchecked, found = found, locate(self._tree, folder, listing, any_script, permit.allows)
            if found != unchecked:
                what = repr(unchecked) if isinstance(unchecked, str) else f"a file in {folder!r}"
                refusal = permit.refusal(what, name)
                if isinstance(found, str):
                    self._notes[name].append(f"{found!r} is served, since {refusal}")
                elif found.fault in (Fault.EMPTY, Fault.UNSUPPORTED):
                    found = Problem(Fault.UNTRUSTED, refusal)
        if isinstance(found, Problem):
            return FoundVersion(self._as_path(folder), problem=found)
        return FoundVersion(self._as_path(folder), self._as_path(found))

    def _file_model(self, path: str) -> FoundModel:
        folder, filename = split(path)
        stem, suffix = split_suffix(filename)
        if filename in SAVED_MODEL_FILES:
            version = FoundVersion(Path(folder), Path(folder))
        elif filename == MLMODEL:
            version = FoundVersion(Path(folder), Path(path))
        elif suffix in (*MODEL_SUFFIXES, *PICKLE_SUFFIXES, *BOOSTER_SUFFIXES):
            version = FoundVersion(Path(folder), Path(path), owns_folder=False)
        else:
            reason = formats.why_unsupported(filename) or (
                f"{filename!r} is not a model: expected {FORMATS}"
            )
            problem = Problem(Fault.UNSUPPORTED, reason)
            version = FoundVersion(Path(folder), problem=problem, owns_folder=False)
        if formats.is_generic(filename):
            return self._lone_version_model(path, folder, version)
        name = self._name or stem
        tomls = files_in(self._tree, folder, *toml_names(name), f"{stem}.toml", SETTINGS_FILE)
        return self._model(name, path, {1: version}, *tomls)

    def _lone_version_model(self, path: str, folder: str, version: FoundVersion) -> FoundModel:
        """A model that its folder names, or the folder above if that one is a version."""
        parent, entry = split(folder)
        home, number = (parent, int(entry)) if _VERSION.fullmatch(entry) else (folder, 1)
        name = self._name or self._folder_name(home)
        tomls = files_in(self._tree, folder, *toml_names(name), "model.toml")
        tomls += files_in(self._tree, home, SETTINGS_FILE)
        triton = next(iter(files_in(self._tree, home, TRITON_CONFIG)), None)
        return self._model(name, path, {number: version}, *tomls, triton=triton)

    def _folder_name(self, folder: str) -> str:
        parent, name = split(folder)
        if name == "onnx" and (
            HUB_ROOT.fullmatch(parent) or is_file(self._tree, f"{parent}/{HUB_CONFIG}")
        ):
            return self._folder_name(parent)
        hub = HUB_ROOT.fullmatch(folder)
        return hub[1] if hub else name or "model"

    def _model(
        self,
        title: str,
        path: str,
        content: dict[int, FoundVersion] | Problem,
        *tomls: str,
        triton: str | None = None,
    ) -> FoundModel:
        """Makes a model of its versions. Of `tomls`, the first applies."""
        name = name_from(title)
        if not content:
            content = Problem(Fault.EMPTY, f"in {path!r}, there is no version or model file yet")
        elif name is None:
            message = f"{title!r} gives no name: {NAME_RULE}; rename it, or serve it as NAME=PATH"
            content = Problem(Fault.BAD_NAME, message)
        return FoundModel(
            name or f"unnamed_{zlib.crc32(ascii(title).encode()):08x}",
            self._as_path(path),
            versions={} if isinstance(content, Problem) else content,
            settings_file=self._as_path(tomls[0]) if tomls else None,
            triton_config=self._as_path(triton) if triton else None,
            problem=content if isinstance(content, Problem) else None,
            permit=self._permits(name or title),
        )

    def _as_path(self, text: str) -> Path:
        """Reuses the last look's paths, since making them is much of an idle server's work."""
        path = self._paths[text] = self._earlier_paths.get(text) or Path(text)
        return path


def _is_numbered(model: FoundModel) -> bool:
    return any(version.folder.parent == model.path for version in model.versions.values())


def _paths(model: FoundModel) -> list[Path]:
    return [version.path for version in model.versions.values() if version.path]


def _is_tabular(model: FoundModel) -> bool:
    paths = _paths(model)
    return bool(paths) and all(formats.is_tabular(path.name) for path in paths)


def _is_empty(found: FoundModel | FoundVersion) -> bool:
    return found.problem is not None and found.problem.fault is Fault.EMPTY


def _is_untrusted(version: FoundVersion) -> bool:
    return version.problem is not None and version.problem.fault is Fault.UNTRUSTED


def _any_servable(models: list[FoundModel]) -> bool:
    return any(version.path for model in models for version in model.versions.values())


def _has_usual_versions(model: FoundModel) -> bool:
    """Whether it is laid out as `<version>/model.*`, unlike a project's `checkpoints/100/a.pt`."""
    return _is_numbered(model) and any(
        version.path is not None
        and (version.path == version.folder or formats.is_generic(version.path.name))
        for version in model.versions.values()
    )
