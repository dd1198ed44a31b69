"""ONNX's operators, as methods of the same names. base.py says how they are called."""
