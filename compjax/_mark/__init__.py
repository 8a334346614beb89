"""`mark`: turns the reductions over rows in a traced loss into markers."""
