"""What we read off a model's structure, and what we do to the model. Trials on it are in `probe/`."""
