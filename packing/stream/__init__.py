"""The Ray Data pipeline, the feeder and the cursor. No torch."""
