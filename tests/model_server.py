"""A loopback server that speaks OpenAI's API, for a real `dspy.LM`."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def model_server(reply):
    """`reply(prompt, key)` gives the answer's text, or a status and an error message."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_chat = "messages" in request  # DSPy 3.4 uses the chat API, and 3.5 the responses API
            prompt = request["messages" if is_chat else "input"][-1]["content"]
            text = prompt if isinstance(prompt, str) else "".join(part["text"] for part in prompt)
            answer = reply(text, self.headers["Authorization"].split()[-1])
            if isinstance(answer, str):
                status, body = 200, {"id": "1", "model": request["model"], **(_chat if is_chat else _response)(answer)}
            else:
                status, body = answer[0], {"error": {"message": answer[1]}}
            data = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def _chat(text):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 11}}


def _response(text):
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    return {
        "status": "completed",
        "output": [message],
        "usage": {"input_tokens": 10, "output_tokens": 1, "total_tokens": 11},
    }
