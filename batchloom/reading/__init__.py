"""From requests for rows to their values: read plans, the engine that runs them, and the cache.

A `Field` is one or more stored arrays seen as one run of rows, and a `Request` asks for some of them. The `Cache`
answers requests. What it does not hold, `rows` has a `Planner` turn into a read plan, and `engine` runs that.
"""
