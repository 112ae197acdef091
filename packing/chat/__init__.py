"""`packing chat`: talking to a model in the terminal. It needs no Ray."""
