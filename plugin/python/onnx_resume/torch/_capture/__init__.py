"""From a live module to its ATen graph, which the library translates."""
