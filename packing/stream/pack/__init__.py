"""Tokenizing and packing: from a block of rows to a block of packs."""
