-- Format 3 adds batches. A row's run has its batch's id here, and so has the batch's own record.
ALTER TABLE runs ADD COLUMN batch TEXT;
CREATE INDEX batch_rows ON runs (batch) WHERE batch IS NOT NULL;
CREATE INDEX listed_runs ON runs (updated) WHERE batch IS NULL OR batch = id;
CREATE INDEX bookmarks ON entries (task) WHERE kind = 'bookmark';
