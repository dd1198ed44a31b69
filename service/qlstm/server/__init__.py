"""The processes of a server, and how they start, talk to each other and stop."""
