"""What the model is told about its sandbox.

The standing instructions are in every prompt, so they are short. But DSPy stores them in the program, which may be
saved, optimised, or run with another factory. So the output of a call's first step also has an introduction, which
corrects whatever the prompt gets wrong, and says what is left of earlier turns.
"""

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..errors import some_of
from ..options import Options
from ..packages import requirements
from ..packages.installable import Installable

_OPENING = "Code runs in a persistent, sandboxed CPython"
# People copy a class's instructions onto other configurations, so this part holds for all of them.
_ALWAYS = (
    f"{_OPENING} with the full standard library, subprocess too. "
    "Write files in the working directory. Threads may call tools. "
    "Do not install packages. "
    "Inputs are reset at each step."
)
LASTS_ONE_CALL = "Other variables and files last between steps, not between turns."
LASTS_ALL_TURNS = "Other variables and files last between steps, and between the turns of this conversation."
_MOST_NAMES = 20


class Prompt(NamedTuple):
    """What an RLM has shown its model."""

    text: str  # its instructions
    factory_instructions: str  # what the factory gave to be put in them
    has_history: bool


class _Fact(NamedTuple):
    """Something that differs between sandboxes."""

    opening: str  # of its sentence, by which any version of it is found in a prompt
    rest: str | None  # None if it does not apply to this sandbox, and so goes unsaid
    denial: str

    @property
    def sentence(self) -> str:
        return self.denial if self.rest is None else self.opening + self.rest

    def is_misstated_in(self, prompt: str) -> bool:
        return prompt.count(self.opening) > prompt.count(self.sentence)

    def is_missing_from(self, prompt: str) -> bool:
        return self.rest is not None and self.sentence not in prompt


def instructions_for(options: Options) -> str:
    return " ".join([_ALWAYS, LASTS_ONE_CALL, *(fact.sentence for fact in _facts(options) if fact.rest is not None)])


def for_conversation(instructions: str) -> str:
    """The user's own instructions stay as they were written."""
    return instructions.replace(LASTS_ONE_CALL, LASTS_ALL_TURNS)


def introduction(prompt: Prompt, own_instructions: str, options: Options, turn: int) -> tuple[str, ...]:
    """`turn` counts from 1 in a conversation, and is 0 outside one."""
    notes = [_corrections(prompt.text, prompt.factory_instructions or own_instructions, options)]
    if prompt.has_history and turn <= 1:
        notes.append("This is a new sandbox. The variables, imports and files of earlier turns are gone.")
    elif turn > 1 and not (prompt.has_history and LASTS_ALL_TURNS in prompt.text):
        notes.append("The variables, imports and files of earlier turns are still here, unless reported as lost.")
    return tuple(notes)


def _corrections(prompt: str, instructions: str, options: Options) -> str:
    """What `prompt` lacks or gets wrong about this sandbox, where it should have carried `instructions`.

    A loaded program has the prompt that it was saved with, an optimiser rewrites it, and a lambda has none to give.
    """
    facts = _facts(options)
    if _OPENING not in instructions:  # the user chose what to say
        sentences = [] if instructions in prompt else [instructions]
        sentences += [fact.sentence for fact in facts if fact.is_misstated_in(prompt)]
    elif _ALWAYS in prompt:
        sentences = [fact.sentence for fact in facts if fact.is_misstated_in(prompt) or fact.is_missing_from(prompt)]
    else:  # there is no telling what it says in other words
        sentences = [_ALWAYS, *(fact.sentence for fact in facts)]
    if not any(sentences):
        return ""
    return " ".join(["About this sandbox, whatever was said before:", *filter(None, sentences)])


def _facts(options: Options) -> list[_Fact]:
    seconds, packages = options.execution_timeout, requirements.names(options.packages)
    ending = "is stopped" if options.on_timeout == "interrupt" else "ends the whole run"
    added, files = _listed(sorted(packages)), _listed(sorted(map(repr, options.files)))
    on_import = ", ".join(Installable(options.installable).names)
    return [
        _Fact("The network is ", "on." if options.network else "off.", ""),
        _Fact(
            "A step that takes more than ",
            f"{seconds:g} seconds {ending}." if seconds else None,
            "Steps have no deadline.",
        ),
        _Fact("Besides what was installed already, there are these packages: ", added, "No packages were added."),
        _Fact(
            "These need only an import: ",
            f"{on_import}." if on_import else None,
            "Only what is installed can be imported.",
        ),
        _Fact("Set for you in os.environ: ", _listed(sorted(options.env)), ""),
        _Fact("Files provided in the working directory: ", files, "The working directory began with no files."),
        # Where the sandbox has a copy, nothing stops a write. Elsewhere `find` needs the slash to enter the link.
        _Fact(
            "Mounted in the working directory (treat as read-only; may be symlinks, so search with `find name/`): ",
            _listed(sorted(map(repr, options.mounts))),
            "",
        ),
        _Fact("Already defined: ", _listed(_defined_by(options.setup or "")), ""),
        _Fact("Save files for the user", " under outputs/." if options.output_dir is not None else None, ""),
    ]


def _defined_by(source: str) -> Iterable[str]:
    """Only names: the source itself may be long, or hold a secret."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):  # the guest's Python may be newer
        return ["what dir() lists"]
    defined = dict(_bindings(statements))
    return [shown for name, shown in defined.items() if shown and not name.startswith("_")]


def _bindings(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str | None]]:
    """Each global name, and how to show it. None for one that is deleted."""
    for node in nodes:
        match node:
            case ast.Import():
                for alias in node.names:
                    yield alias.asname or alias.name, f"{alias.asname} ({alias.name})" if alias.asname else alias.name
            case ast.ImportFrom():
                for alias in node.names:
                    shown = f"all of {node.module}" if alias.name == "*" else alias.asname or alias.name
                    yield shown, shown
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                parameters = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
                yield node.name, f"{node.name}({', '.join(parameters)})"
            case ast.ClassDef():
                yield node.name, node.name
            case ast.Name(ctx=ast.Store() | ast.Del()):
                yield node.id, node.id if isinstance(node.ctx, ast.Store) else None
            case ast.For() | ast.With():  # their own variables are only a means
                yield from _bindings(node.body)
            case ast.stmt() | ast.Tuple() | ast.List() | ast.Starred():
                yield from _bindings(ast.iter_child_nodes(node))


def _listed(names: Iterable[str]) -> str | None:
    listed = some_of(names, _MOST_NAMES)
    return f"{listed}." if listed else None
