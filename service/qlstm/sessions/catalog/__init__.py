"""The models that a server has loaded, and the folder that they come from."""
