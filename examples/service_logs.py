"""Find the service that starts failing, in a log too long for a prompt.

    python examples/service_logs.py
    python examples/service_logs.py app.log --model provider/name --question "Which requests are slowest?"

With no file it generates 20,000 lines, and the exit status says whether the answer matches them.
"""

from collections import Counter
from pathlib import Path

import dspy
from common import Script, argument_parser, read_text, run, using_model
from display import Display, say
from samples import generate_logs

from sandbox_rlm import SandboxInterpreter

QUESTION = "Which service starts failing and does not recover, and from which line?"


class FindOutage(dspy.Signature):
    """Answer the question from the logs. Healthy services have occasional errors too."""

    logs: str = dspy.InputField()
    question: str = dspy.InputField()
    service: str | None = dspy.OutputField(desc="None if no service starts failing")
    first_line: int | None = dspy.OutputField(desc="the line of the outage's first error, counting from 1")
    explanation: str = dspy.OutputField()


def main() -> int:
    parser = argument_parser(__doc__, reads_files=True)
    parser.add_argument("file", nargs="?", type=Path, help="your own log (default: a generated one)")
    parser.add_argument("--question", default=QUESTION, help="your own question, which needs --model")
    args = parser.parse_args()
    own_question = args.question != QUESTION
    if own_question and not args.model:
        parser.error("a script cannot answer your own question. Pass --model provider/name for a model that can.")

    generated = None if args.file else generate_logs()
    logs = generated.text if generated else read_text(args.file, args.encoding)
    if not logs.strip():
        raise ValueError(f"{args.file} is empty.")
    say(f"Logs: {args.file or 'generated'}, {len(logs.splitlines()):,} lines, {len(logs) / 1000:,.0f} KB")
    say(f"Question: {args.question}")

    display = Display()
    rlm = dspy.RLM(
        "logs, question -> answer" if own_question else FindOutage,
        interpreter_factory=SandboxInterpreter.factory(backend=args.backend, on_output=display.write),
    )
    with using_model(args.model, SCRIPT, display):
        result = rlm(logs=logs, question=args.question)

    if own_question:
        say(f"\nAnswer: {result.answer}", "bold")
        return 0
    found = f"{result.service} starts failing at line {result.first_line}" if result.service else "no outage"
    say(f"\nAnswer: {found}.", "bold")
    say(result.explanation)
    if not generated:
        return 0
    if (result.service, result.first_line) == (generated.service, generated.first_line):
        say("This matches what was generated.", "green")
        return 0
    say(f"This does not match what was generated: {generated.service}, from line {generated.first_line}.", "red")
    return 1


# The rest stands in for the model when there is no --model.


def name_commonest_line(prompt: str) -> str:
    lines = prompt.split("\n- ")[1:]
    message, count = Counter(lines).most_common(1)[0]
    return f'{count} of its first {len(lines)} errors say "{message}".'


SCRIPT = Script(
    {
        "Parse the lines, and count each service's errors.": r"""
            import re
            from collections import defaultdict, namedtuple

            Entry = namedtuple("Entry", "line time failed message")
            layout = re.compile(
                r"((?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d\S*)\s+"
                r"(DEBUG|INFO|WARN|WARNING|ERROR|FATAL)\s+service=(\S+)\s*(.*)"
            )
            entries = defaultdict(list)
            for number, line in enumerate(logs.split("\n"), 1):
                if match := layout.fullmatch(line.strip()):
                    time, level, service, message = match.groups()
                    failed = level in ("ERROR", "FATAL")
                    entries[service].append(Entry(number, time, failed, message))
                elif line.strip():
                    raise ValueError(
                        "It reads only the format 'HH:MM:SS LEVEL service=NAME text',"
                        f" and line {number} is {line[:80]!r}."
                    )
            for service, own in sorted(entries.items()):
                errors = sum(entry.failed for entry in own)
                print(f"{service:10}{len(own):7,} lines{errors:6,} errors")
        """,
        "Totals hide when errors began. Find where each service's rate changes most.": """
            from itertools import accumulate, pairwise
            from math import log

            def fit(errors, lines):  # the log-likelihood of one steady rate
                return sum(n * log(n / lines) for n in (errors, lines - errors) if n)

            outages = []
            for service, own in sorted(entries.items()):
                order = [a.time < b.time for a, b in pairwise(own) if a.time != b.time]
                if order.count(False) > max(1, order.count(True)):
                    raise ValueError("It needs the oldest line first.")
                seen = [0, *accumulate(entry.failed for entry in own)]
                n, total = len(own), seen[-1]
                fits = [fit(seen[i], i) + fit(total - seen[i], n - i) for i in range(n)]
                i = fits.index(max(fits))
                if min(i, n - i) >= 20:  # fewer lines could be chance
                    before, after = seen[i] / i, (total - seen[i]) / (n - i)
                    print(f"{service:10}{before:4.0%} ->{after:4.0%} at line {own[i].line}")
                    if before < 0.1 and after > 0.5:
                        outages.append((service, own[i:], before, after))
        """,
        "Ask the sub-model what the errors mean.": r"""
            if len(outages) != 1:
                raise ValueError(
                    "It looks for one service whose errors go from under 10% to over"
                    f" 50%, with 20 lines on each side, and found {len(outages)}."
                )
            [(service, failing, before, after)] = outages
            messages = [entry.message for entry in failing if entry.failed][:20]
            listing = "".join(f"\n- {message}" for message in messages)
            cause = llm_query("In a sentence, what is going wrong?" + listing)
            print(cause)
        """,
        "Submit what the variables hold.": """
            line, time, _, _ = failing[0]
            change = f"At {time} its error rate went from {before:.0%} to {after:.0%}."
            SUBMIT(service=service, first_line=line, explanation=f"{change} {cause}")
        """,
    },
    reply=name_commonest_line,
)

if __name__ == "__main__":
    run(main)
