"""A recorded evaluation: each example takes a mailing list, and returns a clean one.

Afterwards, `sandbox-rlm show runs` lists the calls, and replays any of them.
"""

from pathlib import Path

import dspy
from common import Script, argument_parser, inert, run, using_model

from sandbox_rlm import File, SandboxInterpreter

LISTS = {
    "club": ("Bo@example.org\nal@example.org\nbo@example.org\n", "al@example.org\nbo@example.org\n"),
    "shop": ("  cy@example.org\n\nDi@Example.org\n", "cy@example.org\ndi@example.org\n"),
    "team": ("ed@example.org\r\nunknown\r\ned@example.org\r\n", "ed@example.org\n"),
}
STEPS = {
    "Clean the list and submit it.": """
        found = {line.strip().lower() for line in addresses.read_text().splitlines() if "@" in line}
        with open("clean.txt", "w") as file:
            file.writelines(f"{address}\\n" for address in sorted(found))
        SUBMIT(cleaned="clean.txt")
    """
}


class Clean(dspy.Signature):
    """Write each email address once, in lower case, sorted, one to a line."""

    addresses: File = dspy.InputField()
    cleaned: File = dspy.OutputField()


def has_same_lines(example: dspy.Example, prediction: dspy.Prediction) -> bool:
    return prediction.cleaned.path.read_text().splitlines() == example.cleaned.path.read_text().splitlines()


def write(name: str, text: str) -> File:
    path = Path("lists", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, newline="")
    return File(path)


def main() -> int:
    arguments = argument_parser(__doc__).parse_args()
    examples = [
        dspy.Example(addresses=write(f"{name}.txt", messy), cleaned=write(f"{name}-expected.txt", clean))
        for name, (messy, clean) in LISTS.items()
    ]
    devset = [example.with_inputs("addresses") for example in examples]

    factory = SandboxInterpreter.factory(backend=arguments.backend, output_dir="cleaned", record_dir="runs")
    with using_model(arguments.model, Script(STEPS)):
        evaluate = dspy.Evaluate(devset=devset, metric=has_same_lines, num_threads=3, max_errors=1)
        evaluation = evaluate(dspy.RLM(Clean, interpreter_factory=factory))

    for example, prediction, is_right in evaluation.results:
        print("right" if is_right else "wrong", example.addresses.path.name, "->", inert(prediction.cleaned.path))
    print("To see what the model did: sandbox-rlm show runs")
    return 0 if evaluation.score == 100 else 1


if __name__ == "__main__":
    run(main)
