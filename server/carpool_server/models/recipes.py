"""What the sources and settings ask to have served, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from carpool_server.backends.backend import may_be_text
from carpool_server.models.discovery.found import FoundModel, FoundVersion
from carpool_server.models.discovery.tree import fingerprint
from carpool_server.settings import ModelSettings, VersionSettings

Names = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Recipe:
    """All that goes into one version. Equal recipes give the same model."""

    name: str
    number: int
    found: FoundVersion
    """A pipeline's has neither a path nor a problem."""
    settings: ModelSettings = field(compare=False)
    settings_key: str
    """Stands for the warm-up files and the settings, less `[versions]` and the class names."""
    class_names: Names
    main_file: int = field(compare=False)
    """The fingerprint of `found.path` alone."""
    wakes: bool = field(default=False, compare=False)
    """Whether its load brings back the version that sleeps under its number."""

    def overtakes(self, loading: "Recipe") -> bool:
        """Whether a load in progress is not worth waiting for, as when a hung model is mended.

        A change to any other file may be the loading model's own doing.
        """
        ours, theirs = ((r.main_file, r.settings_key, r.class_names) for r in (self, loading))
        return ours != theirs


@dataclass(frozen=True)
class Offer:
    """One model: the versions that could be loaded, and the policy that picks among them."""

    recipes: Mapping[int, Recipe] = field(default_factory=dict)
    policy: VersionSettings = field(default_factory=VersionSettings)
    error: str = ""
    is_pipeline: bool = False
    remote_versions: frozenset[int] = frozenset()
    """Those at its URL that have no recipe until they are fetched."""
    looks_like_text: bool = False
    """Whether its files are a text model's, which callers may ask before it has been loaded."""


def make_offer(model: FoundModel, settings: ModelSettings) -> Offer:
    versions, problem = model.versions, model.problem
    if settings.graph and not model.is_in_doubt:
        # It needs no files. Triton's have empty version folders.
        versions = {number: FoundVersion(found.folder) for number, found in versions.items()}
        versions, problem = versions or {1: FoundVersion(model.path)}, None
    # Unlike ==, the text tells 1 from 1.0 and true, and finds NaN equal to itself.
    shared = settings.model_dump(exclude={"versions", "class_names", "trust_remote_code"})
    key, names = repr((shared, fingerprint(settings.warmup.files))), settings.class_names
    recipes = {}
    for number, found in versions.items():
        main_file = fingerprint([found.path] if found.path else [])
        recipes[number] = Recipe(model.name, number, found, settings, key, names, main_file)
    error, is_pipeline = problem.message if problem else "", settings.graph is not None
    is_text = any(found.path and may_be_text(found.path, settings) for found in versions.values())
    return Offer(recipes, settings.versions, error, is_pipeline, model.remote_versions, is_text)
