-- Format 4 adds the entries `change` and `stale`, and fields of requests and answers.
-- Rows of earlier formats are read as they are.
CREATE INDEX file_changes ON entries (key) WHERE kind = 'change';
CREATE INDEX forks ON runs (parent) WHERE parent IS NOT NULL;

-- A server asks for these lists every few seconds. The tests are those of the queries in base.py.
CREATE INDEX batches ON runs (updated) WHERE batch = id;
DROP INDEX waiting_runs;
CREATE INDEX waiting_runs ON runs (updated) WHERE status = 'waiting'
    AND (outcome LIKE '%"question"%' OR outcome LIKE '%"approval"%' OR outcome LIKE '%"sleep"%');

-- These serve the filters of a list. Where several apply, SQLite takes the one that was made last.
CREATE INDEX listed_by_workspace ON runs (workspace, updated) WHERE batch IS NULL OR batch = id;
CREATE INDEX listed_by_status ON runs (status, updated) WHERE batch IS NULL OR batch = id;
CREATE INDEX listed_by_agent ON runs (lower(agent), updated) WHERE batch IS NULL OR batch = id;

-- A search matches any part of a run's declared args and its input file. They are kept here in
-- lower case, so that it need not parse the start of every run.
CREATE TABLE given (key INTEGER PRIMARY KEY, text TEXT NOT NULL);

CREATE VIEW starts AS
    SELECT key, lower(trim(
        iif(json_extract(body, '$.program.declares_args'), json_extract(body, '$.program.args'), '')
        || ' ' || coalesce(json_extract(body, '$.program.input.text'), '')
    )) AS text
    FROM entries WHERE kind = 'start' AND json_valid(body);

INSERT INTO given SELECT * FROM starts WHERE text != '';

CREATE TRIGGER keep_given AFTER INSERT ON entries WHEN new.kind = 'start' BEGIN
    INSERT INTO given SELECT * FROM starts WHERE key = new.key AND text != '';
END;

CREATE TRIGGER forget_given AFTER DELETE ON entries WHEN old.kind = 'start' BEGIN
    DELETE FROM given WHERE key = old.key;
END;
