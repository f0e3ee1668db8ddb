"""Training state on disk, in a form that loads in any layout."""
