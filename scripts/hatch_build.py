"""Adds the compiled transport to a wheel or an editable install, wherever it can be built."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import sys_tags

# Hatch loads this file by its path, so its neighbour cannot be imported.
extension = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("build_extension.py"))))


class CompiledTransport(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            if not any(tag.abi == "abi3" for tag in sys_tags()):
                raise extension.BuildError("this Python lacks the stable ABI")
            if version == "editable":
                extension.build_in_the_checkout()
                return
            build_data["force_include"][str(extension.build())] = extension.IN_A_WHEEL
        except extension.BuildError as error:
            self.app.display_warning(f"{error}. The server will use its slower Python transport.")
            return
        platform = self.build_config.builder.get_best_matching_tag().rpartition("-")[2]
        build_data.update(tag=f"cp311-abi3-{platform}", pure_python=False)
