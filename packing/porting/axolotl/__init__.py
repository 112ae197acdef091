"""axolotl's configs. The keys and defaults are those of axolotl 0.21."""
