"""Finds a caller's device, and identifies the compiler that serves it."""
