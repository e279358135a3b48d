"""A web chat about a DataFrame, with a tool from an MCP server. What the code prints streams to the page.

    pip install '.[examples,web]'
    python examples/web_chat.py

Each page has a sandbox of its own, which keeps its variables between questions. Closing the page deletes it.
"""

import asyncio
import contextlib
import sys
from pathlib import Path

import dspy
import mcp
import pandas as pd
import uvicorn
from common import Script, argument_parser
from fastapi import FastAPI, WebSocket
from fastapi.responses import FileResponse

from sandbox_rlm import DataFrame, SandboxInterpreter, asyncify

HERE = Path(__file__).parent
SALES = pd.DataFrame(
    [("americas", "USD", 1200), ("americas", "USD", 800), ("asia", "JPY", 250_000), ("europe", "EUR", 950)],
    columns=["region", "currency", "amount"],
)


class Chat(dspy.Signature):
    """Answer the question about the sales. Give sums of money in euros."""

    sales: DataFrame = dspy.InputField()
    question: str = dspy.InputField()
    answer: str = dspy.OutputField()


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    server = mcp.StdioServerParameters(command=sys.executable, args=[str(HERE / "exchange_rates.py")])
    async with mcp.Client(server) as client:
        tools = [dspy.Tool.from_mcp_tool(client, tool) for tool in (await client.list_tools()).tools]
        app.state.ask = asyncify(dspy.RLM(Chat, tools=tools))
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/")
async def page():
    return FileResponse(HERE / "web_chat.html")


@app.websocket("/chat")
async def chat(socket: WebSocket):
    # A browser lets any site open a WebSocket, and questions cost money.
    if socket.headers.get("origin") not in [f"http://{host}:{socket.url.port}" for host in ("127.0.0.1", "localhost")]:
        return await socket.close()
    await socket.accept()
    loop, questions = asyncio.get_running_loop(), asyncio.Queue()

    def on_output(text: str):  # called on another thread
        asyncio.run_coroutine_threadsafe(socket.send_json({"printed": text}), loop)

    async def answer_questions():
        history = None
        while True:
            question = await questions.get()
            try:
                result = await app.state.ask(sales=SALES, question=question, history=history, interpreter_factory=box)
            except dspy.DSPyError as error:
                await socket.send_json({"error": str(error)})
            else:
                history = result.history
                await socket.send_json({"answer": result.answer})

    box = SandboxInterpreter.factory(backend=app.state.backend, on_output=on_output).session()
    try:
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(answer_questions())
            async for question in socket.iter_text():  # until the page is closed
                questions.put_nowait(question)
            answering.cancel()
    finally:
        await asyncio.to_thread(box.close)


SCRIPT = {
    "Convert the sales to euros, unless an earlier question did.": """
        if "totals" not in globals():
            print("Looking up the rates.", flush=True)
            rates = {currency: float(in_euros(currency)) for currency in sales.currency.unique()}
            totals = (sales.amount * sales.currency.map(rates)).groupby(sales.region).sum()
        print(totals.to_string())
    """,
    "Answer for the regions in the question, or for all.": """
        regions = [region for region in totals.index if region in question.lower()] or totals.index
        SUBMIT(", ".join(f"{region}: {totals[region]:,.0f} euros" for region in regions))
    """,
}

if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    app.state.backend = options.backend
    if options.model:
        dspy.configure(lm=dspy.LM(options.model))
    else:
        print("Model: scripted. It only gives each region's total. For a real one, pass --model provider/name.")
        dspy.configure(lm=dspy.LM("scripted", engine=Script(SCRIPT), cache=False, num_retries=0))
    uvicorn.run(app, port=options.port)
