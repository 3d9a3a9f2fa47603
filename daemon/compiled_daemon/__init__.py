"""The daemon. docs/architecture.md follows a request through these folders."""
