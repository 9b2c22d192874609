"""What the host does for each kind of request. `request_table.py` names these handlers."""
