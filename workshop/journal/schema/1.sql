CREATE TABLE libraries (hash TEXT PRIMARY KEY, modules TEXT NOT NULL);

CREATE TABLE runs (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    name TEXT UNIQUE,
    agent TEXT NOT NULL,
    workspace TEXT NOT NULL,
    library TEXT NOT NULL REFERENCES libraries,
    settings TEXT NOT NULL,
    started REAL NOT NULL,
    updated REAL NOT NULL,
    status TEXT NOT NULL,
    tokens INTEGER NOT NULL,
    title TEXT NOT NULL,
    parent TEXT,
    outcome TEXT NOT NULL
);

-- An entry's key is its run's key times 2^32 plus its seq, so a run's log is one range of rows.
CREATE TABLE entries (
    key INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    request INTEGER NOT NULL,
    task TEXT NOT NULL,
    time REAL NOT NULL,
    body TEXT NOT NULL,
    superseded INTEGER NOT NULL
);

-- What was said in a run: the search index holds only the words of it.
CREATE VIEW said AS
    SELECT key, coalesce(json_extract(body, '$.text'), json_extract(body, '$.result')) AS text
    FROM entries WHERE kind IN ('event', 'note') AND json_valid(body);

CREATE VIRTUAL TABLE words USING fts5(
    text, content = '', detail = none, columnsize = 0, tokenize = 'unicode61 remove_diacritics 2'
);

CREATE TRIGGER index_words AFTER INSERT ON entries WHEN new.kind IN ('event', 'note') BEGIN
    INSERT INTO words (rowid, text) SELECT key, text FROM said WHERE key = new.key AND text != '';
END;

CREATE TRIGGER forget_words BEFORE DELETE ON entries WHEN old.kind IN ('event', 'note') BEGIN
    INSERT INTO words (words, rowid, text)
        SELECT 'delete', key, text FROM said WHERE key = old.key AND text != '';
END;
