"""Models reached through a coding CLI that the user is logged in to."""
