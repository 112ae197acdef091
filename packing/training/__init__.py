"""A run: the job that the driver makes, and the loop that each worker runs."""
