"""From the best kernel of each task to a verified model.so."""
