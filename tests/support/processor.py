"""Runs transformers' processors for `vision.processed`, in a process that has torchvision."""

import json
import pickle
import sys
from pathlib import Path

import torch


def processor_of(folder):
    import transformers as t

    tokenizer = t.AutoTokenizer.from_pretrained(folder)
    family = json.loads((folder / "config.json").read_text())["model_type"]
    if family == "gemma4":
        image, audio = (
            t.Gemma4ImageProcessorPil.from_pretrained(folder),
            t.Gemma4AudioFeatureExtractor(),
        )
        return t.Gemma4Processor(audio, image, tokenizer, t.Gemma4VideoProcessor())
    if family == "phi4_multimodal":
        image = t.Phi4MultimodalImageProcessor.from_pretrained(folder)
        return t.Phi4MultimodalProcessor(image, t.Phi4MultimodalFeatureExtractor(), tokenizer)
    whole = t.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else t.Qwen3VLProcessor
    video = t.Qwen2VLVideoProcessor if family == "qwen2_5_vl" else t.Qwen3VLVideoProcessor
    image = t.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return whole(image, tokenizer, video.from_pretrained(folder))


def run(folder, messages, images, videos, sounds=()):
    processor, how = processor_of(folder), {"add_generation_prompt": True, "tokenize": False}
    text = processor.tokenizer.apply_chat_template(messages, **how)
    given = {"text": [text], "images": images or None, "return_tensors": "pt"}
    if videos:
        given |= {"videos": [frames for frames, _ in videos], "do_sample_frames": True, "fps": 2}
        given["video_metadata"] = [{"total_num_frames": len(f), "fps": r} for f, r in videos]
    inputs = processor(**given, **({"audio": sounds} if sounds else {}))
    return {name: value.numpy() for name, value in inputs.items() if torch.is_tensor(value)}


if __name__ == "__main__":
    sys.path[0] = str(Path(sys.prefix, "video-oracle"))
    if not torch.backends.cuda.is_built():  # its compiled operators then fail to load, unneeded
        torch.library.register_fake = lambda *_, **__: lambda function: function
    pickle.dump([run(*job) for job in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
