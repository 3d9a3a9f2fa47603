"""The daemon. docs/architecture.md follows a request through these folders."""

from compiled.base import python

python.extend_import_path()
