"""Pipeline parallelism: each rank holds some of the layers, and a schedule runs micro-batches through them."""
