from qlstm.convert.optimise.cells import recognise_cells as recognise_cells
