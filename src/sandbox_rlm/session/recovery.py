"""Gives a new worker all that the last one had, and says what the model should know in order to go on."""

import dataclasses

import pydantic

from ..dspy_internals import Caller
from ..options import Options
from ..protocol.lines import ProtocolError
from ..protocol.values import loads
from ..transfer.inputs import Inputs
from .briefing import Briefing
from .runner import Finished, StepRunner
from .step import Restore, Step, StopRequest, WorkerDied

_MOST_NAMES = 50


class _Restored(pydantic.BaseModel):
    as_of: int
    lost: list[str]
    reset: list[str]


class Recovery:
    def __init__(self, runner: StepRunner, inputs: Inputs, briefing: Briefing) -> None:
        self.worker = 1  # the one that has been set up
        self._runner, self._inputs, self._briefing = runner, inputs, briefing
        self._setups: list[Step] = []

    def remember(self, setup: Step) -> None:
        caller = Caller(is_setup=True, locals={})  # the real one would keep the whole call alive
        self._setups.append(dataclasses.replace(setup, caller=caller, stop=StopRequest(), is_repeated=True))

    def forget_turn(self) -> None:
        self._setups = [setup for setup in self._setups if not setup.turn]

    def forget_all(self) -> None:
        self._setups, self._runner.last_variables = [], {}

    def recover(self, death: WorkerDied, step: Step, options: Options) -> str:
        """`step` is the one that met the death. Gives the report for the model."""
        # Inputs that the worker never got as far as using may be what killed it.
        variables = {**self._runner.last_variables, **(step.variables if death.was_running else {})}
        altered = list(self._runner.last_altered)
        worker, restore = death.next_worker, Restore(death.last_checkpoint, with_imports=True)
        while True:
            restoring = Step("", variables, step.fields, step.tools, step.invoke, turn=step.turn, restore=restore)
            try:
                self._set_up(worker, options)
                finished = self._runner.run_quietly(restoring, options, worker)
            except WorkerDied as again:
                worker = again.next_worker
                if again.was_running:  # an import is the likeliest cause, and the values matter more
                    restore = restore._replace(with_imports=False)
            else:
                self.worker = worker
                return _report(death, finished, altered, between_turns=step.opens_a_later_turn)

    def _set_up(self, worker: int, options: Options) -> None:
        self._inputs.forget_worker()
        self._runner.describe_tools_again()
        for setup in self._setups:
            done = self._runner.run_quietly(setup, options, worker).done
            if done.outcome not in ("printed", "value"):
                self._briefing.add(f"Some set-up code failed in the new process:\n{done.text[-2000:]}")


def _report(death: WorkerDied, restoring: Finished, altered: list[str], between_turns: bool) -> str:
    if between_turns:
        cause = f"The Python process died before this turn ({death.how})."
    elif death.was_running:
        cause = f"The Python process died during this step ({death.how}). What the step assigned is lost."
    else:
        cause = f"The Python process died before this step ({death.how}), so none of this step's code ran."
    successor = "A new one has the same files, inputs and tools, but no threads, child processes, seeds or settings."
    sentences = [death.stop_reason, cause, successor]
    return " ".join(filter(None, [*sentences, *_about_variables(restoring, altered, death.last_checkpoint)]))


def _about_variables(restoring: Finished, altered_inputs: list[str], last_finished: int) -> list[str]:
    if restoring.done.outcome != "value":
        return ["All variables and imports were lost."]
    try:
        restored = _Restored.model_validate(loads(restoring.body))
    except pydantic.ValidationError:
        raise ProtocolError("a malformed list of variables") from None
    if restored.as_of == last_finished:
        sentences = ["Imports and plain variables are back, as they were after the last finished step."]
    elif restored.as_of:
        sentences = ["Imports and plain variables are back, but from before the last finished step: check them."]
    else:
        return ["All variables and imports were lost."]
    if restored.lost:
        sentences.append(f"Lost, so make them again: {_listed(restored.lost)}.")
    if reset := restored.reset + altered_inputs:
        sentences.append(f"Back at their first values: {_listed(reset)}.")
    return sentences


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(name[:80] for name in names[:_MOST_NAMES]) + more
