"""From the socket to the application: who may connect, TLS, and the memory and time that a peer may take."""
