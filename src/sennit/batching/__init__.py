"""From the batch that a user passes to this rank's micro-batches: the checks, the count and the cut."""
