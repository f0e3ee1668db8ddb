"""One folder for each kind of parallelism. Each has a `plan`, which needs no ranks and may refuse, and an `apply`."""
