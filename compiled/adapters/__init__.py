"""Adapters for compilers that live in the application. The layer carries them there."""
