"""ONNX Runtime, stock and with ropekit."""
