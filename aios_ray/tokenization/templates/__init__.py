"""Chat templates: choosing one, and rendering it safely."""
