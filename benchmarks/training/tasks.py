"""Small local tasks for lm-eval, one of each kind of request."""

import json
from pathlib import Path
from random import Random
from typing import Any

_QUESTION = "{{story}}\nQuestion: How many apples are there now?\nAnswer:"
_KINDS: dict[str, dict[str, Any]] = {
    "sums_chosen": {
        "output_type": "multiple_choice",
        "doc_to_text": _QUESTION,
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    },
    "sums_written": {
        "output_type": "generate_until",
        "doc_to_text": _QUESTION,
        "doc_to_target": "{{choices[right]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "sums_read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "story",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def write_tasks(folder: Path, rows: int) -> None:
    random, data = Random(0), folder / "sums.jsonl"
    with data.open("w") as file:
        for _ in range(rows):
            first, more, right = random.randint(2, 9), random.randint(2, 9), random.randrange(4)
            story = f"A basket on the table holds {first} apples. Then a farmer comes in from the "
            story += f"orchard, takes off her boots, and puts {more} more apples in the basket."
            choices = [f"There are {first + more + n - right} apples" for n in range(4)]
            print(json.dumps({"story": story, "choices": choices, "right": right}), file=file)
    source = {"dataset_path": "json", "test_split": "test", "fewshot_split": "test"}
    files = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "datasets")}
    for name, fields in _KINDS.items():
        task = {"task": name, "dataset_kwargs": files} | source | fields
        (folder / f"{name}.yaml").write_text(json.dumps(task))
