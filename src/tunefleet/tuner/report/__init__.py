"""What people see: progress, the result and its summary."""
