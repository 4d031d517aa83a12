"""Converting PyTorch modules and ONNX files to one unsplit graph that takes both crops."""
