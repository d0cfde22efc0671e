"""Indexes a folder's text files, retrieves, reranks and answers, all through one server.

jaxinfer serve configs/retrieval.toml
python examples/ask_a_folder.py docs/reference "What does SIGTERM do to running requests?"
"""

import argparse
import json
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np

parser = argparse.ArgumentParser(description="Answers a question from a folder's text files.")
parser.add_argument("folder", type=Path)
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:8080/v1")
given = parser.parse_args()


def post(route: str, **body: Any) -> Any:
    with urlopen(f"{given.url}/{route}", json.dumps(body).encode()) as answer:
        return json.load(answer)


def embed(texts: list[str]) -> list[list[float]]:
    return [row["embedding"] for row in post("embeddings", model="embedder", input=texts)["data"]]


files = sorted(path for path in given.folder.rglob("*") if path.suffix.lower() in (".md", ".txt"))
passages = [
    (file, paragraph[:2000])
    for file in files
    for paragraph in file.read_text("utf-8-sig", "replace").split("\n\n")
    if len(paragraph.split()) > 5
]
if not passages:
    parser.error(f"{given.folder} has no paragraphs in .md or .txt files")
texts = [text for _, text in passages]
index = np.concatenate([embed(texts[n : n + 256]) for n in range(0, len(texts), 256)])

nearest = np.argsort(-index @ embed([given.question])[0])[:20]
documents = [texts[n] for n in nearest]
ranked = post("rerank", model="reranker", query=given.question, documents=documents, top_n=3)
best = [passages[nearest[result["index"]]] for result in ranked["results"]]

context = "\n\n".join(text for _, text in best)
prompt = f"{context}\n\nAnswer from the text above. {given.question}"
messages = [{"role": "user", "content": prompt}]
reply = post("chat/completions", messages=messages, max_tokens=100, temperature=0)
print(reply["choices"][0]["message"]["content"])
print("Sources:", *dict.fromkeys(file for file, _ in best))
