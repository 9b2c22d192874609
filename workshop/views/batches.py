"""Says how a batch stands."""

from collections.abc import Iterator, Sequence

from workshop.events import Wait
from workshop.types.records import Counts, Progress, RunRecord
from workshop.types.spending import Spending
from workshop.util.text import counted, one_line, printable, visible
from workshop.views import waiting
from workshop.views.phrases import rough_duration


def counts_text(counts: Counts) -> str:
    """Write the counts, as in "38/40 rows, 2 failed". A row that waits is not done."""
    parts = [f"{counts.completed + counts.failed:,}/{counted(counts.rows, 'row')}"]
    parts += [f"{counts.failed:,} failed"] if counts.failed else []
    parts += [f"{counts.waiting:,} waiting"] if counts.waiting else []
    if counts.scored:
        parts.append(score_text(counts.passed, counts.scored))
    return ", ".join(parts)


def score_text(passed: int, total: int) -> str:
    """The share is rounded down, so that only a perfect score reads 100%."""
    return f"{passed:,} of {total:,} pass ({100 * passed // max(total, 1)}%)"


def spent_text(spent: Spending) -> str:
    return spent.cost_text or counted(spent.total_tokens, "token")


def progress_parts(progress: Progress) -> list[str]:
    """List the figures, the most useful first, so that a narrow line can drop the last."""
    parts = [counts_text(progress.counts)]
    if progress.seconds_left is not None:
        parts.append(f"{rough_duration(progress.seconds_left)} left")
    if progress.spent.total_tokens:
        parts.append(spent_text(progress.spent))
    if rate := progress.rate:
        figure, unit = (rate, "s") if rate >= 1 else (rate * 60, "min")
        parts.append(f"{figure:,.{0 if figure >= 10 else 1}f} rows/{unit}")
    return [*parts, f"{progress.running} running"]


def stale_question(question: Wait) -> str:
    return "\n".join([visible(question.text), *waiting.meanings(question)])


def how_to_answer(batch: RunRecord) -> str:
    repeat = "repeat the command with --stale redo or --stale keep"
    if not (batch.settings.batch and batch.settings.batch.rows):
        return f"to answer, {repeat}"
    return f"{waiting.how_to_answer(batch.label, batch.outcome.waits[0])}\nor {repeat}"


def overview(batch: RunRecord, troubled: Sequence[RunRecord]) -> Iterator[str]:
    """Yield the lines that `show` prints. `troubled` are some of the failed and waiting rows."""
    state = batch.batch_state
    facts = {
        "batch": f"{batch.id} ({batch.name})" if batch.name else batch.id,
        "agent": batch.agent,
        "model": batch.settings.model,
        "status": f"{batch.status}: {counts_text(state.counts)}",
        "spent": ", ".join(filter(None, [counted(batch.tokens, "token"), batch.spent.cost_text])),
        "input": state.rows,
        "output": state.output,
        "error": batch.outcome.error,
    }
    yield from (printable(f"{name:<7} {value}") for name, value in facts.items() if value)
    for question in batch.outcome.waits:
        yield from ("", stale_question(question), how_to_answer(batch))
        troubled = [row for row in troubled if not row.outcome.stale_question]
    if troubled:
        yield ""
    for row in troubled:
        why = waiting.gist(row.outcome.waits) if row.outcome.waits else row.outcome.error
        yield f"{row.id}  {row.status:<7}  {one_line(row.title, 30)}: {one_line(why or '', 120)}"
    yield f"\nits rows: workshop runs --batch {batch.id}"
