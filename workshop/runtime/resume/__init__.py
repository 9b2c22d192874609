"""How a recorded run is resumed or reloaded. docs/guides/resume.md has the rules.

Read the modules in this order:

log, exchanges   read what happened, and pair each request with its answer
plan             decides where the log is cut, and replays it that far
attempt          takes each request from there on
cache            finds the request's counterpart in an earlier attempt
preview, pairing tell a changed call from an added one
rules            say whether to reuse that, using `dependencies` to see what has changed before it
outside_edits    finds what someone else has edited since a command read it
rewind           takes back changes to files, and `later_commands` hides those that it can't
reload           begins an attempt from the top, and `history` replays a conversation in it
"""
