"""The HTTP interface: `app.create_app` builds it on some sessions, and `server.serve` runs it."""
