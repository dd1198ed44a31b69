"""A worker's side of the server: HTTP, streams and the console. It knows sockets, and no device."""
