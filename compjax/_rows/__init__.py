"""Which axis of each value counts the batch's rows, and what the loss does along it."""
