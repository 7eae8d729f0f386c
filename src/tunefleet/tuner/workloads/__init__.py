"""What a tune can be of, one module each."""
