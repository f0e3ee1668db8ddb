"""The head and its cross-entropy, a chunk of tokens at a time, so that the whole logits never exist."""
