"""Writes a model as an ONNX file that takes raw images, columns or signals."""
