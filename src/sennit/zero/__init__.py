"""Storage of weights and gradients over data ranks, precision, and the optimizer's step."""
