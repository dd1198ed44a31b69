"""/v1/audio: calls, whose audio matters only while their socket is open. docs/audio.md describes them."""
