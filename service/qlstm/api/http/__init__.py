"""The `/v1` routes over HTTP."""
