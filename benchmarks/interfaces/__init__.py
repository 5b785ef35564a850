"""What a call costs through C, NumPy, torch and ONNX Runtime."""
