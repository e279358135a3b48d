"""Turn a folder of CSV files into a table and a chart, with pandas and matplotlib in the sandbox.

    python examples/data_report.py
    python examples/data_report.py ./exports --model provider/name --question "Which products are returned most?"

With no folder it generates a year of sales.
"""

import tempfile
from pathlib import Path

import dspy
from common import Script, argument_parser, run, using_model
from display import Display, say
from samples import write_sales

from sandbox_rlm import DataFrame, File, SandboxInterpreter

QUESTION = "How much revenue did each region bring in, month by month?"


class Report(dspy.Signature):
    """Answer the question from the CSV files. Look at their raw lines first: separators, numbers and dates vary."""

    exports: list[File] = dspy.InputField()
    encoding: str = dspy.InputField()
    question: str = dspy.InputField()
    table: DataFrame = dspy.OutputField()
    chart: File = dspy.OutputField(desc="a PNG")
    summary: str = dspy.OutputField(desc="also says what you assumed or left out")


def main() -> int:
    parser = argument_parser(__doc__, reads_files=True)
    parser.add_argument("folder", nargs="?", type=Path, help="your own CSV files (default: generated ones)")
    parser.add_argument("--question", default=QUESTION, help="your own question, which needs --model")
    parser.add_argument("--output-dir", type=Path, default=Path("reports"), help="for the chart (default: reports)")
    args = parser.parse_args()
    if args.question != QUESTION and not args.model:
        parser.error("a script cannot answer your own question. Pass --model provider/name for a model that can.")

    display = Display()
    factory = SandboxInterpreter.factory(
        backend=args.backend, packages=["pandas", "matplotlib"], output_dir=args.output_dir, on_output=display.write
    )
    with tempfile.TemporaryDirectory() as sample, using_model(args.model, SCRIPT, display):
        write_sales(Path(sample))
        paths = sorted((args.folder or Path(sample)).iterdir())
        exports = [File(path) for path in paths if path.match("[!.]*.[cC][sS][vV]")]
        if not exports:
            raise ValueError(f"There are no .csv files directly in {args.folder}.")
        rlm = dspy.RLM(Report, interpreter_factory=factory)
        result = rlm(exports=exports, encoding=args.encoding, question=args.question)

    say(f"\n{result.table.round(2).to_string()}\n\n{result.summary}\nSaved {result.chart.path}", "bold")
    return 0


# The rest stands in for the model when there is no --model.

SCRIPT = Script(
    {
        "Read every file as text, and refuse any value that could be misread.": r"""
            import pandas as pd

            FORMS = {
                "date": (r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?", "2025-01-31"),
                "region": (r"[^\x00-\x1f]+", "Europe"),
                # In 1.234, the mark could be for thousands or for decimals.
                "revenue": (
                    r"[-+]?\d+([.,](\d\d?|\d{4,})|([.,]\d+)?[eE][-+]?\d+)?",
                    "1234.50 or 1234,50",
                ),
            }

            def read(path):
                try:
                    header = path.read_text(encoding).partition("\n")[0]
                except UnicodeError:
                    raise ValueError(f"Name {path.name}'s encoding, as in --encoding utf-16.")
                separator = max(",;\t|", key=header.count)
                names = [name.strip('" ').lower() for name in header.split(separator)]
                if any(names.count(name) != 1 for name in FORMS):
                    raise ValueError(
                        f"It needs one column each of {', '.join(FORMS)}, and"
                        f" the first line of {path.name} is {header[:80]!r}."
                    )
                try:
                    table = pd.read_csv(
                        path, sep=separator, header=None, dtype=str, na_filter=False,
                        skip_blank_lines=False, skipinitialspace=True, encoding=encoding,
                    ).map(str.strip)
                except pd.errors.ParserError as error:
                    raise ValueError(f"{path.name}: {str(error).strip()}.") from None
                table.columns = table.iloc[0].str.lower()
                table = table[(table != "").any(axis=1)].iloc[1:]
                for name, (pattern, example) in FORMS.items():
                    unfit = table[name][~table[name].str.fullmatch(pattern)]
                    if len(unfit):
                        raise ValueError(
                            f"It needs a {name} like {example}, and row"
                            f" {unfit.index[0] + 1} of {path.name} has {unfit.iloc[0]!r}."
                        )
                return table[list(FORMS)]

            sales = pd.concat(map(read, exports), ignore_index=True)
            if sales.empty:
                raise ValueError("The files have no rows.")
            print(f"{len(sales):,} rows")
        """,
        "Total the revenue by month and region.": """
            dates = sales.date.str[:10]
            days = pd.to_datetime(dates, format="%Y-%m-%d", errors="coerce")
            if days.hasnans:
                raise ValueError(f"There is no such day as {dates[days.isna()].iloc[0]}.")
            sales["month"] = days.dt.to_period("M")
            sales["revenue"] = sales.revenue.str.replace(",", ".").astype(float)
            spellings = sales.region.groupby(sales.region.str.casefold())
            sales["region"] = spellings.transform("first")  # ASIA is Asia
            monthly = sales.groupby(["month", "region"]).revenue.sum().unstack()
        """,
        "Draw it.": """
            import matplotlib.pyplot as plt

            plt.rcParams["text.parse_math"] = False
            axes = monthly.plot(marker="o", figsize=(8, 4.5))
            axes.set(title="Monthly revenue by region", xlabel="", ylabel="Revenue")
            axes.set_ylim(bottom=min(0, monthly.min().min()))
            axes.yaxis.set_major_formatter("{x:,.0f}")
            plt.savefig("chart.png", dpi=150, bbox_inches="tight")
        """,
        "Submit what the variables hold.": r"""
            lines = [f"Revenue from {monthly.index[0]} to {monthly.index[-1]}:"]
            for region, total in monthly.sum().sort_values(ascending=False).items():
                best = monthly[region].idxmax()
                lines.append(f"  {region}: {total:,.2f}, best in {best}")
            SUBMIT(table=monthly, chart="chart.png", summary="\n".join(lines))
        """,
    }
)

if __name__ == "__main__":
    run(main)
