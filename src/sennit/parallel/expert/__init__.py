"""Expert parallelism: each rank holds some of a layer's experts, and tokens reach them by all-to-all."""
