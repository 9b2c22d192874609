-- What keeps projects apart. A database of an earlier release gets it too, so it can be run twice.

-- A run gets its job in the transaction that queues it, so no crash can part the two.
-- A job only says "resume this run", and one too many does no harm.
-- Each project has a queue, named as in jobs.py. A run of an earlier release has no project.
CREATE OR REPLACE FUNCTION add_job() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    -- PostgreSQL reads no JSON with a NUL in it.
    project text := replace(NEW.settings, '\u0000', '\u0020')::json ->> 'project';
    queue text := coalesce(left(encode(sha256(convert_to(project, 'UTF8')), 'hex'), 32), 'default');
BEGIN
    PERFORM procrastinate_defer_jobs_v1(ARRAY[
        (queue, 'go_on', 0, NULL, NULL, jsonb_build_object('run', NEW.id), NULL)
    ]::procrastinate_job_to_defer_v1[]);
    RETURN NULL;
END $$;
DROP TRIGGER IF EXISTS queued ON runs;
CREATE TRIGGER queued AFTER INSERT OR UPDATE OF status ON runs
    FOR EACH ROW WHEN (NEW.status = 'queued') EXECUTE FUNCTION add_job();

-- The store of each agent of a project, wherever that is checked out.
CREATE TABLE IF NOT EXISTS store_names (
    project text,
    agent text,
    store text COLLATE "C" NOT NULL,
    PRIMARY KEY (project, agent)
);

-- The panel asks for these lists every few seconds, or for each branch of a conversation.
CREATE INDEX IF NOT EXISTS batches ON runs (key) WHERE batch = id;
CREATE INDEX IF NOT EXISTS unfinished_runs ON runs (key) WHERE status IN ('running', 'interrupted');
CREATE INDEX IF NOT EXISTS forks ON runs (parent) WHERE parent IS NOT NULL;
