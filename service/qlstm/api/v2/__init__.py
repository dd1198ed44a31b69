"""The Open Inference Protocol at `/v2`, with Triton's sequence and binary-tensor extensions. See docs/triton.md."""
