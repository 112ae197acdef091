"""Converting the configs of axolotl and LLaMA-Factory, with an account of every key."""
