"""One file for each public name."""
