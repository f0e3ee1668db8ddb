"""Context parallelism: each rank holds a share of each row's tokens. On one rank too, it keeps documents apart."""
