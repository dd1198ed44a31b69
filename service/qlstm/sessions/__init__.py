"""The engine's side of a server: sessions, their order, and the batches that run them. It knows no socket.

Workers send what messages.py describes, and call the methods of `Sessions` in service.py. loop.py takes each job from
its arrival to its answer.

This file imports nothing, so that the command line and the workers load no OpenCL.
"""
