"""Trained policies outside training: loading, following and ONNX export."""
