"""One module for each compiler. See `compiled.backend` for the interface."""
