"""Reading the log of a run, planning how it goes on, and replaying it offline."""
