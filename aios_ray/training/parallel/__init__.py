"""How workers find each other, and how they divide a model and its data."""
