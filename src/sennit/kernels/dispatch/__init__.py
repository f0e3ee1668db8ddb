"""The copies and sums around the all-to-all of an MoE layer."""
