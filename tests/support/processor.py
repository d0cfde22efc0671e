"""Runs transformers' processors for `vision.processed`, in a process that has torchvision."""

import inspect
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
            t.Gemma4AudioFeatureExtractor.from_pretrained(folder),
        )
        return t.Gemma4Processor(audio, image, tokenizer, t.Gemma4VideoProcessor())
    if family == "gemma4_unified":
        image = t.Gemma4UnifiedImageProcessor.from_pretrained(folder)
        parts = t.Gemma4UnifiedAudioFeatureExtractor(), image, tokenizer
        return t.Gemma4UnifiedProcessor(*parts, t.Gemma4UnifiedVideoProcessor())
    if name := {"idefics3": "Idefics3", "gemma3": "Gemma3", "mistral3": "Pixtral"}.get(family):
        own = json.loads((folder / "processor_config.json").read_text())
        own.pop("processor_class", None)
        image = getattr(t, f"{name}ImageProcessorPil").from_pretrained(folder)
        return getattr(t, f"{name}Processor")(image, tokenizer, **own)
    if family == "phi4_multimodal":
        image = t.Phi4MultimodalImageProcessor.from_pretrained(folder)
        audio = t.Phi4MultimodalFeatureExtractor.from_pretrained(folder)
        return t.Phi4MultimodalProcessor(image, audio, tokenizer)
    whole = t.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else t.Qwen3VLProcessor
    video = t.Qwen2VLVideoProcessor if family == "qwen2_5_vl" else t.Qwen3VLVideoProcessor
    image = t.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return whole(image, tokenizer, video.from_pretrained(folder))


def run(folder, messages, images, videos, sounds=()):
    processor, how = processor_of(folder), {"add_generation_prompt": True, "tokenize": False}
    text = processor.tokenizer.apply_chat_template(messages, **how)
    given = {"text": [text], "images": images or None, "return_tensors": "pt"}
    if videos:
        given |= {"videos": [frames for frames, _ in videos], "do_sample_frames": True}
        if not (processor.video_processor.fps or processor.video_processor.num_frames):
            given["fps"] = 2  # as Qwen's own code samples
        given["video_metadata"] = [{"total_num_frames": len(f), "fps": r} for f, r in videos]
    if images and "Gemma3" in type(processor).__name__:
        given["images"] = [images]
    inputs = processor(**given, **({"audio": sounds} if sounds else {}))
    return {name: value.numpy() for name, value in inputs.items() if torch.is_tensor(value)}


def known_keys(folder):
    """By the section of processor_config.json, with None for its top level."""

    def keys(part):
        listed = {*inspect.signature(type(part).__init__).parameters} - {"self", "kwargs"}
        return listed | getattr(getattr(part, "valid_kwargs", None), "__annotations__", {}).keys()

    parts = (processor := processor_of(folder)).get_attributes()
    sections = {name: keys(getattr(processor, name)) for name in parts if name != "tokenizer"}
    return sections | {None: keys(processor) - set(parts)}


if __name__ == "__main__":
    sys.path[0] = str(Path(sys.prefix, "video-oracle"))
    if not torch.backends.cuda.is_built():  # its compiled operators then fail to load, unneeded
        torch.library.register_fake = lambda *_, **__: lambda function: function
    jobs = pickle.load(sys.stdin.buffer)
    pickle.dump([run(*job) if job[1:] else known_keys(*job) for job in jobs], sys.stdout.buffer)
