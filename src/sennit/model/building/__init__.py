"""Building a stock model with no weights, and knowing where its values will come from."""
