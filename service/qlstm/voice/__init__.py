"""A noise filter and a voice detector for live calls. docs/voice.md is their manual.

Only `pipecat` and `livekit` import a framework.
"""
