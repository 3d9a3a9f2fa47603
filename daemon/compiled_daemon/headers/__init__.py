"""Gets the headers of a source from its caller, and makes a self-contained job of them."""
