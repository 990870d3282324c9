"""One job on several engines. Only `ray_transport` and `ray_head` know of Ray."""
