"""LLaMA-Factory's configs. The keys and defaults are those of LLaMA-Factory 0.9.5."""
