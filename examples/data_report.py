"""A mounted folder: CSV files are read where they are, and a table and a chart come back.

    python examples/data_report.py
    python examples/data_report.py ./exports --model provider/name --question "Which products are returned most?"

With no folder it generates a year of sales.
"""

import tempfile
from pathlib import Path

import dspy
from common import Script, argument_parser, inert, run, using_model
from samples import write_sales

from sandbox_rlm import DataFrame, File, SandboxInterpreter, show

QUESTION = "How much revenue did each region bring in, month by month?"


class Report(dspy.Signature):
    """Answer the question from the files in exports/."""

    question: str = dspy.InputField()
    table: DataFrame = dspy.OutputField()
    chart: File = dspy.OutputField(desc="a PNG")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="your own files, which need --model")
    parser.add_argument("--question", default=QUESTION, help="your own question, which needs --model")
    args = parser.parse_args()
    if (args.folder or args.question != QUESTION) and not args.model:
        parser.error("a script knows only its own files and question. Pass --model provider/name.")

    with tempfile.TemporaryDirectory() as sample, using_model(args.model, SCRIPT):
        write_sales(Path(sample))
        factory = SandboxInterpreter.factory(
            backend=args.backend,
            mounts={"exports": args.folder or sample},
            installable=["pandas", "matplotlib", "openpyxl"],  # each is sent when the model first needs it
            output_dir="reports",
            on_step=show,
        )
        result = dspy.RLM(Report, interpreter_factory=factory)(question=args.question)
    print(inert(f"\n{result.table.round(2).to_string()}\n\nSaved {result.chart.path}"))


# The rest stands in for the model when there is no --model.

SCRIPT = Script(
    {
        "Read the files.": """
            from glob import glob
            import pandas as pd

            paths = sorted(glob("exports/*.csv"))
            sales = pd.concat(pd.read_csv(path, parse_dates=["date"]) for path in paths)
            sales.head(3)
        """,
        "Total the revenue by month and region, and draw it.": """
            import matplotlib.pyplot as plt

            sales["month"] = sales.date.dt.to_period("M")
            monthly = sales.groupby(["month", "region"]).revenue.sum().unstack()
            monthly.plot(marker="o", figsize=(7, 3.5), title="Monthly revenue by region")
            plt.savefig("chart.png", bbox_inches="tight")
        """,
        "Submit both.": """
            SUBMIT(table=monthly, chart="chart.png")
        """,
    }
)

if __name__ == "__main__":
    run(main)
