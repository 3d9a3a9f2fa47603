"""From a request to a binary: planning, builds in flight, queues and the builder."""
