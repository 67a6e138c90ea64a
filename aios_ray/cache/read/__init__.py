"""Reading the rows of a prepared dataset."""
