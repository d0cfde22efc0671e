"""llama.cpp's own converter, in one process of its own, as it has its own `gguf` package."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / ".tools" / "llama.cpp-source"


def require_source():
    if not SOURCE.is_dir():
        stop = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
        stop("needs llama.cpp's converter: make llama-converter")
    return SOURCE


@contextmanager
def running():
    """Gives a function that converts a folder, or with `mmproj` its tower."""
    require_source()
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-P", __file__], text=True, **pipes) as child:

        def convert(folder, path, *more, mmproj=False, kind="f32"):
            flags = [folder, "--outfile", path, "--outtype", kind, *["--mmproj"] * mmproj, *more]
            print(json.dumps(list(map(str, flags))), file=child.stdin, flush=True)
            assert not (error := json.loads(child.stdout.readline())), error
            return path

        yield convert


def _serve():
    import logging
    import traceback

    sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]
    import conversion
    import convert_hf_to_gguf
    from conversion.base import TextModel
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    def set_vocab(model):
        """It knows real tokenizers by their hashes, and so not the tests' byte-level one."""
        model.get_vocab_base_pre = lambda _: "gpt-2"
        with pytest.MonkeyPatch.context() as patch:  # a family's class adds tokens of its own
            patch.setattr(AutoTokenizer, "from_pretrained", PreTrainedTokenizerFast.from_pretrained)
            TextModel._set_vocab_gpt2(model)

    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)
    for line in sys.stdin:
        sys.argv[1:], error = json.loads(line), None
        config = json.loads(Path(sys.argv[1], "config.json").read_text())
        try:
            name = conversion.get_model_architecture(config, conversion.ModelType.TEXT)
            kind = conversion.get_model_class(name)
            is_tiny = config.get("text_config", config).get("vocab_size", 0) < 1000
            with pytest.MonkeyPatch.context() as patch:
                for each in (kind, *vars(kind).values()) if is_tiny else ():
                    if isinstance(each, type) and issubclass(each, TextModel):
                        patch.setattr(each, "set_vocab", set_vocab)
                convert_hf_to_gguf.main()
        except (Exception, SystemExit):
            error = traceback.format_exc()
        print(json.dumps(error), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
