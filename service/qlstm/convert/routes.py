"""What to do with a file that no reader takes."""

# Keras 3's load_model fails on an LSTM that Keras 2 saved, but load_weights works.
FROM_OLDER_KERAS = "Build the same layers in Keras 3, call load_weights on this file, then model.save('model.keras')"
_FROM_PYTORCH = (
    "PyTorch's files are pickles, which are never loaded; export the model with "
    "torch.onnx.export(model.eval(), (example_input,), 'model.onnx')"
)

BY_SUFFIX = dict.fromkeys((".h5", ".hdf5"), FROM_OLDER_KERAS) | dict.fromkeys((".pt", ".pth", ".pkl"), _FROM_PYTORCH)
