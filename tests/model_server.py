"""A loopback server that speaks OpenAI's chat API, for a real `dspy.LM`."""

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
            answer = reply(str(request["messages"][-1]["content"]), self.headers["Authorization"].split()[-1])
            if isinstance(answer, str):
                choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer}}
                usage = {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 11}
                status, body = 200, {"id": "1", "model": request["model"], "choices": [choice], "usage": usage}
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
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()
