"""From a user's files to batches of tokens. `cache.prepare` is the way in."""
