"""From requests for rows to their values: read plans, the engine that runs them, and the cache."""
