"""Count incidents by cause and region: SQL for what is exact, a sub-model for what needs reading.

    python examples/incidents.py
    python examples/incidents.py --model provider/name --background-records 50000

It writes the answer, the steps and two checks to result.json. The exit status says whether both checks passed.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Literal

import dspy
import pydantic
from common import Script, argument_parser, run, using_model
from display import Display, say
from samples import INCIDENT_LABELS, generate_incidents

from sandbox_rlm import SandboxInterpreter

RESULT = Path("result.json")


class Incident(pydantic.BaseModel):
    id: str
    region: str
    environment: str
    severity: int
    summary: str


class ReviewIncidents(dspy.Signature):
    """Find the serious production incidents that our own changes caused, and count them by region.

    Load the incidents into SQLite, and select the candidates: environment 'production' and severity 1 or 2.
    Label their summaries with one llm_query_batched call of at most 4 prompts. The cause is 'change' (our own
    release or configuration), 'capacity' (a resource ran out) or 'vendor' (another company failed).
    Count in SQL, and submit from variables.
    """

    incidents: list[Incident] = dspy.InputField(desc="each is a dict in the REPL")
    causes: dict[str, Literal["change", "capacity", "vendor"]] = dspy.OutputField(desc="of every candidate, by id")
    change_ids: list[str] = dspy.OutputField(desc="the candidates whose cause is 'change'")
    changes_by_region: dict[str, int] = dspy.OutputField(desc="how many of those each region had")


def inconsistencies(result: dspy.Prediction, incidents: list[Incident]) -> list[str]:
    """Whether the answer adds up, which needs no labels and so works on any data."""
    regions = {i.id: i.region for i in incidents if i.environment == "production" and i.severity <= 2}
    problems = [f"{key} is a candidate with no cause" for key in sorted(regions.keys() - result.causes.keys())]
    problems += [f"{key} is not a candidate" for key in sorted(result.causes.keys() - regions.keys())]
    if sorted(result.change_ids) != sorted(key for key, cause in result.causes.items() if cause == "change"):
        problems.append("change_ids is not the ids whose cause is 'change', once each")
    counted = Counter(regions[key] for key in result.change_ids if key in regions)
    if counted != Counter(result.changes_by_region):
        problems.append(f"change_ids add up to {dict(counted)}, not {result.changes_by_region}")
    return problems


def disagreements(result: dspy.Prediction) -> list[str]:
    """The fixture is model-labelled, so this measures agreement and not truth."""
    return [
        f"{key} is {result.causes.get(key)!r}, and {label!r} in the fixture"
        for key, label in INCIDENT_LABELS.items()
        if result.causes.get(key) != label
    ]


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--background-records", type=int, default=0, metavar="N", help="add N irrelevant incidents")
    args = parser.parse_args()
    if args.background_records < 0:
        parser.error("--background-records cannot be negative.")

    RESULT.unlink(missing_ok=True)  # or a run that fails would leave an earlier run's answer
    incidents = [Incident(**record) for record in generate_incidents(args.background_records)]
    say(f"Incidents: {len(incidents):,}")

    display = Display()
    rlm = dspy.RLM(
        ReviewIncidents,
        max_iters=6,
        max_llm_calls=4,
        interpreter_factory=SandboxInterpreter.factory(backend=args.backend, on_output=display.write),
    )
    with using_model(args.model, SCRIPT, display):
        result = rlm(incidents=incidents)

    problems = {
        "ids_and_counts_are_consistent": inconsistencies(result, incidents),
        "labels_agree_with_model_labelled_fixture": disagreements(result),
    }
    report = {
        "model": args.model or "scripted",
        "answer": {name: result[name] for name in ReviewIncidents.output_fields},
        "checks": {name: {"passed": not found, "problems": found} for name, found in problems.items()},
        "trajectory": result.trajectory,
    }
    RESULT.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")

    say(f"\nCaused by our own changes: {', '.join(result.change_ids)}", "bold")
    say(f"By region: {', '.join(f'{region} {count}' for region, count in result.changes_by_region.items())}", "bold")
    for name, found in problems.items():
        say("\n  ".join([f"{'FAILED' if found else 'passed'}: {name}", *found]), "red" if found else "green")
    say(f"Wrote {RESULT.absolute()}")
    return 1 if any(problems.values()) else 0


# The rest stands in for the model when there is no --model.

CLUES = {
    "change": ["release", "deploy", "rolled back", "reverted", "migration", "config", "flag"],
    "capacity": ["traffic", "exhausted", "ran out", "filled up", "saturated"],
    "vendor": ["provider", "supplier", "third-party", "external"],
}


def label_by_clues(prompt: str) -> str:
    summaries = json.loads(prompt.splitlines()[-1])
    return json.dumps(
        {
            key: max(CLUES, key=lambda cause: sum(clue in summary.lower() for clue in CLUES[cause]))
            for key, summary in summaries.items()
        }
    )


SCRIPT = Script(
    {
        "Load the incidents into SQLite, and select the candidates.": '''
            import json, sqlite3

            db = sqlite3.connect(":memory:")
            db.execute("""
                CREATE TABLE incident (id, region, environment, severity, summary)
            """)
            db.executemany("""
                INSERT INTO incident
                VALUES (:id, :region, :environment, :severity, :summary)
            """, incidents)
            candidates = db.execute("""
                SELECT id, summary FROM incident
                WHERE environment = 'production' AND severity <= 2 ORDER BY id
            """).fetchall()
            print(len(candidates), "candidates among", len(incidents), "incidents")
        ''',
        "Have the sub-model label them, in four prompts sent at once.": r"""
            task = "Map each id to its cause, in JSON: change, capacity or vendor.\n"
            prompts = [task + json.dumps(dict(candidates[i::4])) for i in range(4)]
            causes = {}
            for reply in llm_query_batched(prompts):
                causes |= json.loads(reply)
            for key, summary in candidates:
                print(key, f"{causes[key]:8}", summary[:55] + "...")
        """,
        "Count by region.": '''
            db.execute("CREATE TABLE label (id PRIMARY KEY, cause)")
            db.executemany("INSERT INTO label VALUES (?, ?)", causes.items())
            by_region = dict(db.execute("""
                SELECT region, count(*) FROM incident JOIN label USING (id)
                WHERE cause = 'change' GROUP BY region ORDER BY region
            """))
            by_region
        ''',
        "Submit what the variables hold.": """
            ids = sorted(key for key, cause in causes.items() if cause == "change")
            SUBMIT(causes=causes, change_ids=ids, changes_by_region=by_region)
        """,
    },
    reply=label_by_clues,
)

if __name__ == "__main__":
    run(main)
