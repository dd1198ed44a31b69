"""What is saved of a session, when, and how it comes back."""
