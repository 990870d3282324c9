"""Internal: one job on several engines. Only `on_ray` and `head` know of Ray."""
