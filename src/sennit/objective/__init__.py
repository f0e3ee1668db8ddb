"""What a batch's loss is: which rows share a pass, what the sum is divided by, the task's loss and balance terms."""
