"""Saves programs as a user of release 0.1.0 would have. README.md says how to run it."""

from pathlib import Path

import dspy

from sandbox_rlm import DataFrame, Directory, File, SandboxInterpreter, backends


class Review(dspy.Signature):
    """Review the document."""

    doc: File = dspy.InputField()
    folder: Directory = dspy.InputField()
    table: DataFrame = dspy.InputField()
    report: File = dspy.OutputField()
    tree: Directory = dspy.OutputField()
    totals: DataFrame = dspy.OutputField()


class Convert(dspy.Signature):
    doc: File = dspy.InputField()
    report: File = dspy.OutputField()


class Staging(SandboxInterpreter):
    backend = backends.LocalBackend(memory_mb=1024)
    env = {"STAGE": "subclass", "GITHUB_TOKEN": "saved-with-the-class"}  # noqa: RUF012
    execution_timeout = 30


def relative(value):
    """A `File` or a `Directory` holds an absolute path, which would be that of whoever made the save."""
    vars(value).update(path=value.path.relative_to(Path.cwd()))
    return value


def save(name, program):
    program.save(f"programs-0.1/{name}", save_program=True)


Path("data").mkdir()
Path("data/doc.txt").touch()
doc, folder = relative(File("data/doc.txt")), relative(Directory("data", exclude=["*.log"], follow_links=True))

factory = SandboxInterpreter.factory(
    env={"STAGE": "factory", "GITHUB_TOKEN": "saved-with-the-factory"}, files={"given": folder}, setup="ready = True"
)
fields = dspy.RLM(Review, interpreter_factory=factory)
fields.generate_action.demos = [dspy.Example(doc=doc, folder=folder, reasoning="Look.", code="print(doc)")]
save("fields", fields)

save("subclass", dspy.RLM(Convert, interpreter_factory=Staging))

every_backend = dspy.Module()
for backend in (
    backends.LocalBackend(memory_mb=1024),
    backends.DockerBackend(memory_mb=1024, cpus=1, processes=256, scratch_mb=256),
    backends.PodmanBackend(memory_mb=1024),
    backends.KubernetesBackend(memory_mb=1024, pod={"metadata": {"labels": {"team": "data"}}}),
    backends.E2BBackend(api_key="never-saved"),
    backends.SuperserveBackend(api_key="never-saved"),
):
    factory = SandboxInterpreter.factory(backend=backend, env={"STAGE": backend.name})
    setattr(every_backend, backend.name, dspy.RLM(Convert, interpreter_factory=factory))
save("backends", every_backend)
