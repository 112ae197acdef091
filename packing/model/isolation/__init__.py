"""Keeping documents apart in any model, and the checks that prove it before the first step."""
