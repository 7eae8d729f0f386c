"""From a recipe to machine code, in warm workers that may die."""
