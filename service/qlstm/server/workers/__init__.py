"""Several worker processes that own the sockets, around the one engine process that owns the sessions."""
