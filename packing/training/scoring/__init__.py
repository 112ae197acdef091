"""`packing score`: a job that runs a model over rows, and trains nothing."""
