"""The process that loads a driver and compiles."""
