"""The measured ranges of the ready-made models, installed as `qlstm.recipes` and read by `qlstm.convert.recipe`."""
