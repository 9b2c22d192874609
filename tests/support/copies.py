"""Fills a journal quickly, with copies of the rows of a real run."""

from workshop.journal.base import FIELDS, SEQS


def multiply(journal, run, count):
    """Add copies of a run, each a minute older. The text COPY reads copy7x in the seventh."""
    [(last,)] = journal._query("SELECT max(key) FROM runs")
    changed = {
        "id": "lower(hex(randomblob(6)))" if journal.is_local else "left(md5(id || n), 12)",
        "title": "replace(title, 'COPY', 'copy' || n || 'x')",
        "started": "started - 60 * n",
        "updated": "updated - 60 * n",
    }
    names = FIELDS if journal.is_local else (*FIELDS, "epoch")
    journal._change(
        f"""WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)
        INSERT INTO runs ({", ".join(names)})
        SELECT {", ".join(changed.get(name, name) for name in names)}
        FROM numbers, runs WHERE id = ? ORDER BY n DESC""",
        *(count, run),
    )
    base = journal._base(run)
    journal._change(
        f"""INSERT INTO entries
        SELECT entries.key - ? + runs.key * {SEQS}, kind, request, task, time,
            replace(body, 'COPY', 'copy' || (? - runs.key) || 'x'),
            superseded{"" if journal.is_local else ", words"}
        FROM runs CROSS JOIN entries WHERE runs.key > ? AND entries.key > ? AND entries.key < ?""",
        *(base, last + count + 1, last, base, base + SEQS),
    )
