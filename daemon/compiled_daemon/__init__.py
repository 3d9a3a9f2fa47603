"""The daemon. docs/architecture.md follows a request through these folders."""

import compiled as compiled  # It makes the released names of these modules importable.
