"""The RLM or Flex call that is using an interpreter, and what each of its steps is for.

Theory of operation. DSPy gives an interpreter code, variables and tools, and never says who is calling or why. But we
need the signature, to check the fields, and we need to tell DSPy's own set-up from the model's steps.

DSPy always adds tools of its own, which shows that there is a call. The stack is then walked once, to find the
`forward` that is running, and with it the signature. A nested RLM has no `forward` on the host, since that runs in the
parent sandbox. Set-up is told from other steps by its content: see `_is_setup`.

On DSPy 3.5 an RLM does this, in order:

    execute(bootstrap, {"__dspy_spec": ...})    set-up: links a later `import dspy` to this call
    execute("import dspy")                      set-up, only if a field has one of DSPy's own types
    start()                                     `Call.prepare` then sends the other inputs
    execute(code, {"_raw_<name>": ...})         set-up, for each input of such a type
    execute(prelude + code, inputs)             each of the model's steps
    shutdown()
"""

import contextlib
import dataclasses
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import dspy

from ..errors import Ended, StepFailed
from ..options import Options
from ..session import Session, Step, is_nested
from . import compatibility, fields, prompt
from .bridge import Bridge
from .compatibility import Feature
from .tools import Function, is_dspys, model_keys

_OWN_IMPORT = "import dspy"


@dataclasses.dataclass(frozen=True)
class _Note:
    """It stands among RLM's descriptions of the inputs, of which RLM only calls `format`."""

    text: str

    def format(self) -> str:
        return self.text


class Call:
    """It belongs to the thread that DSPy calls the interpreter from."""

    def __init__(self, tools: Mapping[str, Function], forward: FrameType | None) -> None:
        self.bridge = Bridge.behind(tools)
        self._dspys_tool = next(_added_by_dspy(tools))  # DSPy makes it anew for each call
        self._forward = forward
        self._module: Any = forward.f_locals["self"] if forward else None
        self._is_rlm = isinstance(self._module, dspy.RLM)
        self._is_nested = forward is None and is_nested()
        self._last_step_was_setup = self._is_prepared = self._is_introduced = False
        self._last_code = ""
        self._tools = tools
        if not (forward or self._is_nested):
            compatibility.warn_once(fields.UNKNOWN_SIGNATURE)

    @staticmethod
    def find(tools: Mapping[str, Function], known: "Call | None") -> "Call | None":
        """The call that gave an interpreter these tools, or None if the user's own code is driving it."""
        if known and (known._is_nested or tools.get(known._dspys_tool[0]) == known._dspys_tool[1]):
            known.bridge = known.bridge or Bridge.behind(tools)  # a subclass may start before DSPy has added its tools
            return known
        return Call(tools, _running_forward()) if any(_added_by_dspy(tools)) else None

    def check_inputs(self) -> None:
        if self._is_rlm:
            fields.check_inputs(self._inputs, self._module.signature)

    def prepare(self, session: Session, step: Step) -> None:
        """Once, just before an RLM first asks its model. `step` has the call's tools, and no code."""
        if self._is_prepared or not self._is_rlm:
            return
        self._is_prepared = True
        if session.options.output_dir is not None:
            compatibility.require(Feature.LAST_STEP)
        has_imported_dspy = self._last_step_was_setup and self._last_code == _OWN_IMPORT
        inputs = fields.sent_at_every_step(self._inputs, may_have_dspys_types=has_imported_dspy)
        step = dataclasses.replace(step, variables=inputs, is_setup=True, is_in_call=True)
        session.prepare_call(step, fields.packages_for(self._module.signature))
        if changes := fields.descriptions(self._inputs):
            compatibility.require(Feature.PREVIEWS)
            variables = self._locals["variables"]  # the list is this one call's own
            variables[:] = [each.model_copy(update=changes.get(each.name, {})) for each in variables]
        if compatibility.has(Feature.PREVIEWS) and (news := session.take_news()):
            self._locals["variables"].append(_Note(f"[Sandbox] {news}"))

    def annotate(self, step: Step, instructions: Callable[[], str], options: Options) -> Step:
        """`step`, marked with what it is for. `instructions` gives the interpreter's own."""
        prelude, code = _split_prelude(step.code)
        is_setup = not prelude and self._is_setup(step)
        self._last_step_was_setup, self._last_code = is_setup, code
        # Until RLM's loop has begun, a step that is not set-up is the user's own, as from a subclass's `start`.
        counts_iterations = self._is_rlm and compatibility.has(Feature.LAST_STEP)
        iteration = self._locals.get("iteration") if counts_iterations else None
        is_in_loop = iteration is not None or not counts_iterations
        is_read_by_model = step.is_read_by_model and is_in_loop and not is_setup
        is_first = is_read_by_model and not self._is_introduced
        self._is_introduced |= is_read_by_model
        return dataclasses.replace(
            step,
            code=code,
            prelude=prelude,
            is_setup=is_setup,
            is_read_by_model=is_read_by_model,
            is_in_call=True,
            is_last=iteration is not None and iteration + 1 == self._module.max_iters,
            introduction=prompt.introduction(self._prompt(), instructions(), options, step.turn) if is_first else (),
        )

    def raise_if_fatal(self, code: str, failure: StepFailed) -> None:
        """If its own import fails recoverably, DSPy carries on without the types that the call needs."""
        if self._last_step_was_setup and code == _OWN_IMPORT:
            raise Ended(f"DSPy could not be imported in the sandbox.\n{failure}\n") from None

    def answer(self, submitted: dict[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
        """What RLM should get for a SUBMIT. `types` are the few that `output_fields` names."""
        if self.bridge:
            submitted = {name: self.bridge.opened(value) for name, value in submitted.items()}
        if self._module is None and not self._is_nested:
            fields.refuse_what_needs_a_signature(submitted)
        return fields.fitted_answer(submitted, {**types, **self._output_types})

    def value(self, result: Any) -> Any:
        """What Flex should get for a last expression, which holds its outputs."""
        return fields.fitted_flex_result(result, self._output_types, self.bridge) if self._module else result

    # What a watcher asks. For a nested RLM little is known, since its `forward` runs in the parent sandbox.

    @property
    def inputs(self) -> Mapping[str, Any] | None:
        return self._inputs if self._forward else None

    def is_written_by_model(self, step: Step) -> bool:
        """For an annotated step. Flex has two: one defines the module that a model wrote, and one runs it."""
        if step.fields is not None:
            return step.is_read_by_model
        return not step.is_setup and (bool(step.variables) or step.code == getattr(self._module, "module_src", None))

    @property
    def step_number(self) -> int | None:
        iteration: int | None = self._locals.get("iteration") if self._is_rlm else None
        return None if iteration is None else iteration + 1

    @property
    def trajectory(self) -> Sequence[Any]:
        """DSPy's entries, with `code` and `output`, for the steps that it is done with. 3.4 omits a final one."""
        if not (self._is_rlm and compatibility.has(Feature.TRAJECTORY)):
            return ()
        entries: Sequence[Any] = self._locals.get("turn_entries", getattr(self._locals.get("history"), "entries", ()))
        return entries

    def refusal_of(self, number: int) -> str | None:
        """Why DSPy did not take what this step submitted, once it is done with the step."""
        outputs = [entry.output for entry in self.trajectory[number - 1 : number]]
        return next((output for output in outputs if not output.startswith("FINAL")), None)

    @property
    def is_out_of_steps(self) -> bool:
        return self._is_rlm and len(self.trajectory) == self._module.max_iters

    @property
    def outputs(self) -> dict[str, Any] | None:
        """What an RLM is about to return, whether its model submitted it or was asked for it in words."""
        if not (self._is_rlm and compatibility.has(Feature.TRAJECTORY)):
            return None
        history, result = self._locals.get("history"), self._locals.get("result")
        if compatibility.HAS_BRIDGE:
            candidates = history.messages[-1:] if history is not None and self.trajectory else []
        else:
            traced = (given for _, inputs, given in dspy.settings.trace or () if inputs.get("repl_history") is history)
            candidates = [result] if isinstance(result, dspy.Prediction) else list(traced)
        names = self._output_types
        return next(
            ({name: each[name] for name in names} for each in candidates if names.keys() <= {*each.keys()}), None
        )

    def flex_outputs(self, result: object) -> dict[str, Any] | None:
        """The fields in the value of Flex's last step. None for any other step's."""
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            if isinstance(self._module, dspy.Flex) and isinstance(result, str):
                return dict(json.loads(result)["fields"] if compatibility.HAS_BRIDGE else json.loads(result))
        return None

    def model_keys(self, error: BaseException | None) -> list[str]:
        return model_keys(self._tools, error)

    @property
    def _locals(self) -> Mapping[str, Any]:
        return self._forward.f_locals if self._forward else {}

    @property
    def _inputs(self) -> Mapping[str, Any]:
        assert self._forward
        inputs: Mapping[str, Any] = self._locals[inspect.getargs(self._forward.f_code).varkw or ""]
        return inputs

    @property
    def _output_types(self) -> dict[str, Any]:
        outputs = self._module.signature.output_fields if self._module else {}
        return {name: field.annotation for name, field in outputs.items()}

    def _is_setup(self, step: Step) -> bool:
        """DSPy's set-up has a variable that begins with an underscore, as no field can, or is the import after that."""
        if step.code == _OWN_IMPORT and not step.variables:
            return self._last_step_was_setup and not self._is_introduced
        if step.fields is None:  # Flex passes its inputs under such a name too
            return "__dspy_spec" in step.variables
        return any(name.startswith("_") for name in step.variables)

    def _prompt(self) -> prompt.Prompt:
        if self._is_nested:  # it was built in the parent sandbox, from what the parent's factory says
            text = self.bridge.nested_instructions() if self.bridge else ""
            return prompt.Prompt(text, text, has_history=False)
        if not (self._is_rlm and compatibility.has(Feature.PROMPT)):
            return prompt.Prompt("", "", has_history=False)
        known, build = self._locals, self._module._action_signature_for_current_factory
        factory = known["interpreter_factory"]
        arguments = [factory, known.get("sub_agent_rules", "")][: len(inspect.signature(build).parameters)]
        has_history = bool(getattr(known.get("history"), "messages", None))
        return prompt.Prompt(
            build(*arguments).instructions, getattr(factory, "execution_instructions", ""), has_history
        )


def _added_by_dspy(tools: Mapping[str, Function]) -> Iterator[tuple[str, Function]]:
    """The names count too, since a user may lend the guest any function of DSPy's."""
    for name, tool in tools.items():
        if (name == "llm_query" or name.startswith("__")) and is_dspys(tool):
            yield name, tool


def _running_forward() -> FrameType | None:
    """The only walk of the stack. It goes by public names alone: the two classes and their `forward`."""
    frame: FrameType | None = sys._getframe()
    while frame:
        is_dspys_forward = frame.f_code.co_name in ("forward", "aforward") and _is_in_dspy(frame)
        if is_dspys_forward and isinstance(frame.f_locals.get("self"), (dspy.RLM, dspy.Flex)):
            return frame
        frame = frame.f_back
    return None


def _is_in_dspy(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("dspy.")


def _split_prelude(code: str) -> tuple[str, str]:
    """RLM 3.5 adds a line to the model's code. Run apart, it does not shift the model's line numbers."""
    is_known = compatibility.HAS_BRIDGE and compatibility.has(Feature.LINE_NUMBERS)
    prelude = sys.modules[compatibility.RLM]._REBIND if is_known else ""
    return (prelude, code.replace(prelude, "", 1)) if prelude and prelude in code else ("", code)
