"""A long input: find the service that starts failing, in a log too long for a prompt.

    python examples/service_logs.py
    python examples/service_logs.py app.log --model provider/name --question "Which requests are slowest?"

With no file it generates 20,000 lines.
"""

from collections import Counter
from pathlib import Path

import dspy
from common import Script, argument_parser, inert, run, using_model
from samples import generate_logs

from sandbox_rlm import SandboxInterpreter, show

QUESTION = "Which service starts failing and does not recover, from which line, and why?"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="your own log, in UTF-8, which needs --model")
    parser.add_argument("--question", default=QUESTION, help="your own question, which needs --model")
    args = parser.parse_args()
    if (args.file or args.question != QUESTION) and not args.model:
        parser.error("a script knows only its own log and question. Pass --model provider/name.")
    logs = args.file.read_text(encoding="utf-8-sig") if args.file else generate_logs().text

    factory = SandboxInterpreter.factory(backend=args.backend, on_step=show)
    rlm = dspy.RLM("logs, question -> answer", interpreter_factory=factory)
    with using_model(args.model, SCRIPT):
        result = rlm(logs=logs, question=args.question)
    print(f"\nAnswer: {inert(result.answer)}")


# The rest stands in for the model when there is no --model.

SCRIPT = Script(
    {
        "See who is failing at the end of the log.": """
            from collections import Counter
            lines = logs.splitlines()
            late = Counter(line.split()[2] for line in lines[-2000:] if " ERROR " in line)
            print(f"{len(lines):,} lines, such as {lines[0]!r}")
            late.most_common(2)
        """,
        "Find its first error, and ask the sub-model what its errors mean.": r"""
            [(service, _)] = late.most_common(1)
            errors = [n for n, line in enumerate(lines) if f"ERROR {service} " in line]
            sample = "\n".join(lines[n] for n in errors[:20])
            cause = llm_query(f"What is going wrong?\n{sample}")
        """,
        "Submit what the variables hold.": """
            name = service.removeprefix("service=")
            SUBMIT(f"{name} starts failing at line {errors[0] + 1}: {cause}.")
        """,
    },
    reply=lambda prompt: Counter(line.split(maxsplit=3)[3] for line in prompt.splitlines()[1:]).most_common(1)[0][0],
)

if __name__ == "__main__":
    run(main)
