-- Format 2 adds the status `waiting`, the entry `attempt`, and more values of `superseded`.
-- Rows of format 1 are read as they are.
CREATE INDEX waiting_runs ON runs (updated) WHERE status = 'waiting';
CREATE INDEX set_aside ON entries (key) WHERE superseded > 1;
CREATE INDEX task_events ON entries (task) WHERE kind IN ('event', 'note');
