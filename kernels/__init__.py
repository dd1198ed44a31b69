"""The OpenCL C sources, read by `qlstm.engine`."""
