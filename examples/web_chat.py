"""A web chat about a DataFrame, with a tool from an MCP server. What the code prints streams to the page.

    pip install '.[examples,web]'
    python examples/web_chat.py --workers 2

Each conversation's variables, files and history are kept under chats/. So any worker process can answer its next
question, also after a restart, and no sandbox runs between questions.
"""

import asyncio
import contextlib
import os
import sys
import uuid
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
CHATS = Path("chats")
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
async def lifespan(app: FastAPI):  # in each worker process
    if model := os.environ.get("CHAT_MODEL"):
        dspy.configure(lm=dspy.LM(model))
    else:
        dspy.configure(lm=dspy.LM("scripted", engine=Script(SCRIPT), cache=False, num_retries=0))
    server = mcp.StdioServerParameters(command=sys.executable, args=[str(HERE / "exchange_rates.py")])
    async with mcp.Client(server) as client:
        tools = [dspy.Tool.from_mcp_tool(client, tool) for tool in (await client.list_tools()).tools]
        app.state.ask = asyncify(dspy.RLM(Chat, tools=tools))
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/")
async def page():
    return FileResponse(HERE / "web_chat.html")


async def answer(question: str, folder: Path, factory) -> str:
    """One turn of the conversation that is kept in `folder`."""
    saved = folder / "history.json"
    history = dspy.History.model_validate_json(saved.read_bytes()) if saved.exists() else None
    chat = factory.session(state=folder / "sandbox")
    try:
        result = await app.state.ask(sales=SALES, question=question, history=history, interpreter_factory=chat)
    finally:
        await asyncio.to_thread(chat.close)
    for message in result.history.messages:
        message.pop("sales", None)  # JSON cannot hold the table, and the model is not shown this copy
    partial = folder / f"{uuid.uuid4()}.partial"
    partial.write_bytes(result.history.model_dump_json().encode())
    partial.replace(saved)
    return result.answer


@app.websocket("/chat/{chat_id}")
async def chat(socket: WebSocket, chat_id: uuid.UUID):  # as a UUID, it cannot name another folder
    # A browser lets any site open a WebSocket, and questions cost money.
    if socket.headers.get("origin") not in [f"http://{host}:{socket.url.port}" for host in ("127.0.0.1", "localhost")]:
        return await socket.close()
    await socket.accept()
    loop = asyncio.get_running_loop()
    questions: asyncio.Queue[str] = asyncio.Queue()

    def on_output(text: str):  # called on another thread
        asyncio.run_coroutine_threadsafe(socket.send_json({"printed": text}), loop)

    async def answer_questions():
        factory = SandboxInterpreter.factory(on_output=on_output)
        while True:
            question = await questions.get()
            try:
                await socket.send_json({"answer": await answer(question, CHATS / str(chat_id), factory)})
            except dspy.DSPyError as error:
                await socket.send_json({"error": str(error)})

    async with asyncio.TaskGroup() as tasks:
        answering = tasks.create_task(answer_questions())
        async for question in socket.iter_text():  # until the page is closed
            questions.put_nowait(question)
        answering.cancel()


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
    parser.add_argument("--workers", type=int, default=1, help="how many processes serve the pages")
    options = parser.parse_args()
    if options.backend:
        os.environ["SANDBOX_RLM_BACKEND"] = options.backend
    os.environ["CHAT_MODEL"] = options.model or ""
    if not options.model:
        print("Model: scripted. It only gives each region's total. For a real one, pass --model provider/name.")
    uvicorn.run("web_chat:app", port=options.port, workers=options.workers)
