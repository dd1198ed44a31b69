"""WebSocket `/v1/stream`."""
