"""Prints each requirement that users get, pinned to the lowest version that the project allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in *project["dependencies"], *extras["cuda"], *extras["fleet"]:
    print(re.sub(r">=([^,]+).*", r"==\1", requirement))
