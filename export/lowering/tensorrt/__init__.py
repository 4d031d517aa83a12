"""Lowering for TensorRT: no plugins, FP32 where FP16 would overflow, and one form for each TensorRT generation."""
