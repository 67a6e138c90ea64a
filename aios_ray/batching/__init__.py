"""The plan: which rows each step reads. It is a pure function of dataset, seed and step."""
