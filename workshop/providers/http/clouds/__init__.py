"""The clouds that serve Claude and GPT. Each is reached through its client in the SDK."""
