"""A parser for each format. Each gives a `Source`: ONNX operators, and layers for what those cannot say."""
