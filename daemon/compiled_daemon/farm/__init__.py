"""From a miss to a binary: builds in flight, queues and workers."""
