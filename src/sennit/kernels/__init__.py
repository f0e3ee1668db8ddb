"""Products and losses that are worth a kernel of their own. Nothing here knows about ranks."""
