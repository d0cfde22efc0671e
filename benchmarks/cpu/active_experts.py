"""The time of a decode step, as an expert model gets more experts or chooses more of them."""

import json
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from jaxinfer.bench.measure import decode_rate, token_times, without_shortcuts
from jaxinfer.cli.arguments import read_settings
from jaxinfer.loader.models import TextModel

VARIANTS = [(16, 8), (64, 8), (256, 8), (64, 2), (64, 32)]  # experts, and how many are chosen
ROUNDS = 9


def start(folder: Path, experts: int, chosen: int) -> TextModel:
    config = json.loads(Path("configs/shapes/small-experts.json").read_text())
    path = folder / f"{chosen}-of-{experts}.json"
    path.write_text(json.dumps(config | {"num_experts": experts, "num_experts_per_tok": chosen}))
    flags = ["model.random_weights=true", "model.quantize=int4", "engine.max_context=512"]
    return TextModel(without_shortcuts(read_settings(str(path), flags)), compile_all=False)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        processors = [stack.enter_context(closing(start(Path(folder), *v))) for v in VARIANTS]
        rounds = [
            [decode_rate(token_times(p, 1, 65, 1)) for p in processors] for _ in range(ROUNDS)
        ]
    print("| Experts | Chosen | All weights, MB | Active, MB | Step, ms |\n" + "|---" * 5 + "|")
    for variant, processor, *rates in zip(VARIANTS, processors, *rounds, strict=True):
        sizes = (
            f"{size / 1e6:.0f}"
            for size in (processor.plan.weight_bytes, processor.plan.active_bytes)
        )
        cells = *map(str, variant), *sizes, f"{1e3 / statistics.median(rates):.1f}"
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
