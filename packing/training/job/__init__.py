"""The driver's side of a run: making the `Job` that every worker gets."""
