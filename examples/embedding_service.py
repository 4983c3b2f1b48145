"""Serves sentence embeddings from one loaded model, with a thread for each request.

    tunebook compile minilm.onnx --dim batch_size=1 --dim sequence_length=1..512 -o minilm.so
    python examples/embedding_service.py minilm.so 8000
    curl 127.0.0.1:8000 -d '[101, 7592, 2088, 102]'

A request is a JSON list of token ids. The answer is the mean of their vectors.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import tunebook


def embed(model, tokens):
    length = model.inputs[0].shape[1]
    if not isinstance(length, int):  # the library takes a range of lengths, so nothing is padded
        length = len(tokens)
    if not 0 < len(tokens) <= length or not all(type(token) is int for token in tokens):
        raise ValueError(f"give a list of 1 to {length} token ids")
    inputs = {entry.name: np.zeros((1, length), entry.dtype) for entry in model.inputs}
    inputs["input_ids"][0, : len(tokens)] = tokens
    inputs["attention_mask"][0, : len(tokens)] = 1
    vectors = model(inputs)[model.outputs[0].name]
    return vectors[0, : len(tokens)].mean(0).tolist()


def make_server(library, port):
    model = tunebook.load(library)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                tokens = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, answer = 200, {"embedding": embed(model, tokens)}
            except (tunebook.TunebookError, ValueError, TypeError, OverflowError) as error:
                status, answer = 400, {"error": str(error)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    make_server(sys.argv[1], int(sys.argv[2])).serve_forever()
