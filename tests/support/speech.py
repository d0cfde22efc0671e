"""Tiny random speech models, made and saved by transformers, and sounds to give them."""

import functools
import io
import re
import string
import wave
from pathlib import Path

import av
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

RATE = 16_000
_PIECES = ["<unk>", ".", *string.ascii_lowercase[:14], *(f"▁{x}" for x in "opqrstuvwxyzabcd")]
BLANK = len(_PIECES)
_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "subsampling_conv_channels": 32,
    "conv_kernel_size": 5,
}
_PREDICTOR = {"decoder_hidden_size": 32, "blank_token_id": BLANK, "max_symbols_per_step": 3}
_CLASSES = {
    "parakeet_ctc": "ParakeetForCTC",
    "parakeet_rnnt": "ParakeetForRNNT",
    "parakeet_tdt": "ParakeetForTDT",
    "nemotron_asr_streaming": "NemotronAsrStreamingForRNNT",
    "nemotron3_5_asr": "Nemotron3_5AsrForRNNT",
}
CONFORMERS = list(_CLASSES)

JFK = (
    "And so my fellow Americans ask not what your country can do for you "
    "ask what you can do for your country"
)


def _randomize(model):
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if name.endswith("running_var"):
                weight.uniform_(0.5, 1.5)
            elif weight.ndim == 1:
                weight.normal_("norm" in name and name.endswith("weight"), 0.2)
            elif weight.ndim:
                weight.normal_(0, 1.2 * weight[0].numel() ** -0.5)
    return model.eval()


def _spread(layer, run):
    """Centres its outputs, in which random weights would let one constant drown the sound."""
    outputs = []
    with layer.register_forward_hook(lambda *call: outputs.append(call[2])):
        run()
    out = outputs[0][0] if outputs[0].ndim == 3 else outputs[0]
    out = out.T if out.shape[-1] != len(layer.bias) else out
    layer.bias.sub_(out.mean(0))
    for parameter in layer.parameters():
        parameter.mul_(2 / out.std(0).mean())


def conformer_class(model_type):
    return getattr(transformers, _CLASSES[model_type])


def save_conformer(folder, model_type, **encoder):
    """Its blank is made about as likely as all other tokens together."""
    torch.manual_seed(0)
    is_ctc, streams = model_type == "parakeet_ctc", model_type.startswith("nemotron")
    context = {"sliding_window": 13, "default_num_lookahead_tokens": 3} if streams else {}
    sizes = {"vocab_size": BLANK + 1, "pad_token_id": BLANK, **({} if is_ctc else _PREDICTOR)}
    if model_type == "nemotron3_5_asr":
        sizes |= {"num_prompts": 32, "prompt_intermediate_size": 32, "default_prompt_id": 5}
    kind = conformer_class(model_type)
    model = _randomize(
        kind(kind.config_class(encoder_config=_ENCODER | context | encoder, **sizes))
    )
    name = "NemotronAsrStreaming" if streams else "Parakeet"
    (extractor := getattr(transformers, f"{name}FeatureExtractor")()).save_pretrained(folder)
    inputs = extractor(babble(3, seed=99), sampling_rate=RATE, return_tensors="pt")
    with torch.no_grad():
        if is_ctc:
            _spread(model.ctc_head, lambda: model(**inputs))
        else:
            model.decoder.embedding.weight.mul_(8)
            model.decoder.decoder_projector.weight.mul_(4)
            model.generation_config.decoder_start_token_id = BLANK
            _spread(model.encoder_projector, lambda: model.get_audio_features(**inputs))
            _spread(model.joint.head, lambda: model.joint.head(torch.randn(500, 32).mul(2).relu()))
        bias = (model.ctc_head if is_ctc else model.joint.head).bias
        bias[BLANK] += 3.5
        if model_type == "parakeet_tdt":  # transformers would stay at one frame for ever
            bias[BLANK + 1] -= 4
            model.config.max_symbols_per_step = 10
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(_PIECES)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(["<blank>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def save_whisper(folder, **sizes):
    """It has the real one's windows and special tokens, but only bytes for text."""
    torch.manual_seed(0)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    names = "endoftext startoftranscript en de translate transcribe startoflm startofprev"
    names += " nospeech notimestamps"
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names.split()])
    stacks = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
    config = transformers.WhisperConfig(
        **{f"{side}coder_{name}": n for side in ("en", "de") for name, n in stacks.items()}
        | {"d_model": 64, "max_target_positions": 64}
        | sizes,
        vocab_size=tokenizer.get_vocab_size() + 1501,
        begin_suppress_tokens=None,
        decoder_start_token_id=257,
        **{f"{name}_token_id": 256 for name in ("bos", "eos", "pad")},
    )
    _randomize(transformers.WhisperForConditionalGeneration(config)).save_pretrained(folder)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def babble(seconds, seed=0):
    """Tones and noise that change ten times a second."""
    rng, count = np.random.default_rng(seed), round(seconds * RATE)
    pitch, level = (
        rng.uniform(*span, count // 1600 + 1).repeat(1600)[:count] for span in [(0.02, 2), (0, 1)]
    )
    return (
        0.3 * level * np.sin(pitch.cumsum()) + rng.normal(0, 0.05, count) * (1 - level) ** 4
    ).astype("f")


def read_wav(path):
    with wave.open(str(path)) as file:
        assert (file.getframerate(), file.getnchannels()) == (RATE, 1)
        return np.frombuffer(file.readframes(-1), "<i2").astype("f") / 2**15


def recorded(samples, format="wav", codec="pcm_s16le", rate=RATE, layout="mono"):
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = RATE
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        for each in (frame, None):
            container.mux(stream.encode(each))
    return file.getvalue()


@functools.cache
def cues(text, format):
    """As FFmpeg reads them."""
    with av.open(io.BytesIO(text.encode()), format=format) as file:
        packets = (packet for packet in file.demux() if packet.size)
        return [(bytes(p).decode(), p.pts / 1000, (p.pts + p.duration) / 1000) for p in packets]


def real_whisper(size):
    patterns = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download(f"openai/whisper-{size}", allow_patterns=patterns))


def spoken_words(text):
    return re.findall(r"[a-z']+", text.lower())
