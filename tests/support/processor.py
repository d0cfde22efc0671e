"""Runs transformers' processors for `vision.processed`, in a process that has torchvision."""

import pickle
import sys
from pathlib import Path

import torch


def main():
    sys.path[0] = str(Path(sys.prefix, "video-oracle"))
    if not torch.backends.cuda.is_built():  # its compiled operators then fail to load, unneeded
        torch.library.register_fake = lambda *_, **__: lambda function: function
    import transformers as t

    def run(folder, messages, images, videos):
        is_older = "qwen2_5" in (folder / "config.json").read_text()
        whole = t.Qwen2_5_VLProcessor if is_older else t.Qwen3VLProcessor
        video = t.Qwen2VLVideoProcessor if is_older else t.Qwen3VLVideoProcessor
        tokenizer = t.AutoTokenizer.from_pretrained(folder)
        parts = t.Qwen2VLImageProcessorPil.from_pretrained(folder), video.from_pretrained(folder)
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        given = {"text": [text], "images": images or None, "return_tensors": "pt"}
        if videos:
            given |= {
                "videos": [frames for frames, _ in videos],
                "do_sample_frames": True,
                "fps": 2,
            }
            given["video_metadata"] = [{"total_num_frames": len(f), "fps": r} for f, r in videos]
        inputs = whole(parts[0], tokenizer, parts[1])(**given)
        return {name: value.numpy() for name, value in inputs.items() if torch.is_tensor(value)}

    pickle.dump([run(*job) for job in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)


if __name__ == "__main__":
    main()
