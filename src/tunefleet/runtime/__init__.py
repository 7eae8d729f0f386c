"""What runs on a device: the C runner, the core of model.so, and its Python wrapper."""
