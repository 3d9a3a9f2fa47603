"""Puts the compiled layer into the wheel. Without a C compiler the wheel goes without it."""

import runpy
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LayerHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable":  # it is built at first use, and again when its source changes
            return
        layer = runpy.run_path(str(Path(self.root, "compiled/layer/build.py")))
        for name in layer["PARTS"]:
            target = Path(self._folder.name, name)
            try:
                layer["build"](target, name=name)
            except OSError as error:
                self.app.display_warning(f"`compiled run` will need a C compiler: {error}")
                return
            build_data["force_include"][str(target)] = f"compiled/layer/{name}"
        build_data["pure_python"] = False
        build_data["tag"] = (
            "py3-none-" + self.build_config.builder.get_best_matching_tag().split("-")[2]
        )

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()
