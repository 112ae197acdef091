from packing.sources.text.lines import LineFile  # noqa: F401  # TEMPORARY
