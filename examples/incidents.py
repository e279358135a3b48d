"""A typed answer: a sub-model reads each incident's report, and code does the counting."""

from typing import Literal

import dspy
from common import Script, argument_parser, run, using_model
from samples import INCIDENTS

from sandbox_rlm import SandboxInterpreter, show


class CountCauses(dspy.Signature):
    """Label each incident with llm_query_batched, and count the labels in code.

    The cause is 'change' (our own release or configuration), 'capacity' (a resource ran out) or 'vendor' (another
    company failed).
    """

    incidents: dict[str, str] = dspy.InputField(desc="each one's report, by id")
    counts: dict[Literal["change", "capacity", "vendor"], int] = dspy.OutputField()


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    factory = SandboxInterpreter.factory(backend=args.backend, on_step=show)
    with using_model(args.model, SCRIPT):
        result = dspy.RLM(CountCauses, interpreter_factory=factory)(incidents=INCIDENTS)
    print(f"\nCounts: {result.counts}")


# The rest stands in for the model when there is no --model.

CLUES = {
    "change": ["release", "deploy", "rolled back", "reverted", "migration", "config", "flag"],
    "capacity": ["traffic", "exhausted", "ran out", "filled up", "saturated"],
    "vendor": ["provider", "supplier", "third-party", "external"],
}
SCRIPT = Script(
    {
        "Have the sub-model label them, all at once.": """
            task = "In one word, was the cause a change, capacity or a vendor? "
            labels = llm_query_batched([task + report for report in incidents.values()])
            for key, label in zip(incidents, labels):
                print(key, f"{label:8}", incidents[key][:55] + "...")
        """,
        "Count the labels.": """
            SUBMIT(counts={label: labels.count(label) for label in sorted(set(labels))})
        """,
    },
    reply=lambda prompt: max(CLUES, key=lambda cause: sum(clue in prompt.lower() for clue in CLUES[cause])),
)

if __name__ == "__main__":
    run(main)
