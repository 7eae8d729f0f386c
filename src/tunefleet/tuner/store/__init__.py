"""The output folder, and the database of trials in it."""
