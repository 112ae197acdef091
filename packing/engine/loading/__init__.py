"""Building the model: what it is made of, and where its first weights come from."""
