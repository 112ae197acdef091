"""A model and its optimizer on a device mesh. It needs neither Ray nor pydantic."""
