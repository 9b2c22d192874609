"""The tools that the host runs for an agent, whether built in or the user's own."""
