"""Rewrites of a draft that keep its function. They know no file format."""
