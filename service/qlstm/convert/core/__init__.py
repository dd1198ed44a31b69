"""The one importer. A format's parser gives it ONNX operators, and it gives the model of one step.

walk.py runs the operators on labels, which tape.py records. roll.py finds one step in that record, states.py finds the
state, and `optimise` makes the layers few and fast. reading.py tries the input's axes as time, and check.py runs the
result beside the file.
"""
