"""Files of text: JSON Lines, JSON, CSV, TSV and plain text, compressed or not."""
