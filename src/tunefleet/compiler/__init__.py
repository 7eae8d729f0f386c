"""From an ONNX file to tasks, and the steps that call them."""
