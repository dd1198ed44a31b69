from qlstm.convert.optimise.simplify import simplify as simplify
