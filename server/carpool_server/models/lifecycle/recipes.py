"""What the sources and settings ask to have served, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from carpool_server.models.discovery.found import FoundModel, FoundVersion
from carpool_server.models.discovery.tree import fingerprint
from carpool_server.models.lifecycle.class_names import Names
from carpool_server.settings import ModelSettings, VersionSettings


@dataclass(frozen=True)
class Recipe:
    """All that goes into one version. Equal recipes give the same model."""

    found: FoundVersion
    """A pipeline's has neither a path nor a problem."""
    settings: ModelSettings = field(compare=False)
    settings_key: str
    """Stands for the warm-up files and for every setting but those that choose versions."""
    main_file: int = field(compare=False)
    """The fingerprint of `found.path` alone."""

    def overtakes(self, loading: "Recipe") -> bool:
        """Whether a load in progress is not worth waiting for, as when a hung model is mended.

        A change to any other file may be the loading model's own doing.
        """
        return (self.main_file, self.settings_key) != (loading.main_file, loading.settings_key)


@dataclass(frozen=True)
class Offer:
    """One model: the versions that could be loaded, and the policy that picks among them."""

    recipes: Mapping[int, Recipe] = field(default_factory=dict)
    policy: VersionSettings = field(default_factory=VersionSettings)
    error: str = ""
    is_pipeline: bool = False


def make_offer(
    model: FoundModel, settings: ModelSettings, class_names: Mapping[int, Names] | None = None
) -> Offer:
    """`class_names` are those of single versions, in place of the settings' own."""
    versions, problem = model.versions, model.problem
    if settings.graph and not model.is_in_doubt:
        # It needs no files. Triton's have empty version folders.
        versions = {number: FoundVersion(found.folder) for number, found in versions.items()}
        versions, problem = versions or {1: FoundVersion(model.path)}, None
    # Unlike ==, the text tells 1 from 1.0 and true, and finds NaN equal to itself.
    shared = settings.model_dump(exclude={"versions", "class_names", "trust_remote_code"})
    key = repr((shared, fingerprint(settings.warmup.files)))
    recipes = {}
    for number, found in versions.items():
        names = (class_names or {}).get(number, settings.class_names)
        own = settings.model_copy(update={"class_names": names})
        main_file = fingerprint([found.path] if found.path else [])
        recipes[number] = Recipe(found, own, f"{key}{names!r}", main_file)
    error = problem.message if problem else ""
    return Offer(recipes, settings.versions, error, settings.graph is not None)
