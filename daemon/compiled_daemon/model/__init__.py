"""The values that the stages of a build pass to each other."""
