"""Shared prefixes in the modules that mix tokens outside varlen attention: scans, convolutions, sparse attention."""
