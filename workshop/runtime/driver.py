"""Keeps a run's script going, and puts another in its place when the agent is reloaded."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from workshop import events
from workshop.errors import WorkshopError
from workshop.lua import Vm
from workshop.runtime import trust
from workshop.runtime.context import RunContext
from workshop.runtime.message_log import MessageLog
from workshop.runtime.outcome import Ending
from workshop.runtime.resume.log import RunLog
from workshop.runtime.resume.plan import Plan
from workshop.runtime.stepper import Stepper

if TYPE_CHECKING:
    from workshop.runtime.resume.reload import Reloaded


class Driver:
    def __init__(
        self, run: RunContext, plan: Plan, reloaded: "Reloaded | None", go_live: Callable[[], None]
    ) -> None:
        self._run, self._go_live, self._reloaded = run, go_live, reloaded
        self.stepper = self._new_stepper(plan)

    async def run(self) -> Ending:
        await self._catch_up()
        while not (ending := await self.stepper.run()):
            await self._reload()
        return ending

    def _new_stepper(self, plan: Plan) -> Stepper:
        run, log = self._run, plan.kept
        run.sub_agents, run.modules = log.pinned("name"), log.pinned("module")
        run.message_log = MessageLog(run.images)
        sources = (entry.data() for entry in log.of("source"))
        run.permissions.is_trusted = trust.is_trusted(run.project.catalog, run.record, sources)
        if not (vm := self._reloaded and self._reloaded.vm):
            library = run.project.journal.library(run.record.library)
            vm = Vm(library, run.record.settings.heap_bytes, log.unedited_rounds())
        return Stepper(vm, plan, run, self._go_live)

    async def _catch_up(self) -> None:
        if reloaded := self._reloaded:
            emit = self._run.recorder.emit
            if reloaded.is_edited:
                emit(events.Reloaded(self._run.record.settings.path))
            emit(reloaded.commands)
            for warning in reloaded.warnings:
                emit(events.Warned(warning))
        await self.stepper.catch_up(is_warm=bool(reloaded and reloaded.vm))

    async def _reload(self) -> None:
        """Switch to the edited files. The old VM goes on if they can't replay the conversation."""
        from workshop.runtime.resume.reload import rehearse

        run, journal = self._run, self._run.project.journal
        options = replace(run.options, reload=True, redo=False)
        try:
            project, log = run.project.afresh(), RunLog.to_go_on(journal, run.record.id)
            self._reloaded = await rehearse(project, run.record, log, options)
        except WorkshopError as error:
            return run.recorder.emit(events.ReloadRefused(str(error)))
        await self.stepper.shut_down("the agent was reloaded")
        self._reloaded.commit(project, run.recorder)
        run.use(project)
        self.stepper = self._new_stepper(Plan(RunLog.to_go_on(journal, run.record.id)))
        await self._catch_up()
