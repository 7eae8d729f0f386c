"""Families of schedules for a GPU, which serve OpenCL and CUDA alike."""
