"""What we learn of a model, and what we do to it. Nothing here knows about other ranks."""
