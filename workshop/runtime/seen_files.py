"""Which version of each file a run's models last saw.

A tool's answer names the versions that it showed, and this is read back from the journal. So it
holds after a resume or a reload, and a fork knows only what was seen before it branched off.
"""

from workshop.journal import Journal


class SeenFiles:
    def __init__(self, journal: Journal, run: str) -> None:
        self._journal, self._run = journal, run
        self._read_until = 0
        self._versions: dict[str, dict[str, str]] = {}  # by path, then by task, the latest last

    def version(self, path: str, task: str) -> str | None:
        """Return the version that `task` last saw, or else the one that any task last saw.

        A task may have been handed the conversation of the task that read the file.
        """
        self._catch_up()
        by_task = self._versions.get(path, {})
        return by_task.get(task) or next(reversed(by_task.values()), None)

    def _catch_up(self) -> None:
        for entry in self._journal.entries(self._run, after=self._read_until, kind="answer"):
            self._read_until = entry.seq
            match entry.data():
                case {"value": {"seen_files": dict(seen)}}:
                    for path, version in seen.items():
                        by_task = self._versions.setdefault(path, {})
                        by_task.pop(entry.task, None)
                        by_task[entry.task] = version
