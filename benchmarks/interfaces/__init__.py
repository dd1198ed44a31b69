"""Times the same work through each interface that users call."""
