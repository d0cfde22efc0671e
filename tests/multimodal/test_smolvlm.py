"""The real SmolVLM-256M-Instruct against transformers, in Python and over each protocol."""

import base64
import io

import numpy as np
import pytest
import transformers
from PIL import ExifTags, Image, ImageDraw, ImageFont

import jaxinfer
from jaxinfer.models.siglip import SiglipConfig
from jaxinfer.multimodal.smolvlm import SmolProcessor
from tests.conftest import downloaded
from tests.serve.conftest import serving
from tests.support.vision import picture, seen_by_oracle

QUESTION, TOKENS = "What does the sign say?", 8


def sign(background):
    """It is wide, and so takes few squares."""
    image = Image.new("RGBA", (1200, 280), background)
    ImageDraw.Draw(image).text((250, 30), "OPEN", "black", ImageFont.load_default(200))
    return image


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def from_a_phone():
    """Its pixels lie on their side, and a tag says so."""
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    data = saved(sign("yellow").convert("RGB").rotate(90, expand=True), "JPEG", exif=exif)
    return data, Image.open(io.BytesIO(data)).rotate(-90, expand=True)


def see_through():
    """What is behind the transparency is as black as the letters."""
    image = sign((0, 0, 0, 0))
    return saved(image, "PNG"), Image.alpha_composite(
        Image.new("RGBA", image.size, "white"), image
    ).convert("RGB")


@pytest.fixture(scope="module")
def folder():
    return downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="module")
def processor(folder):
    return transformers.AutoProcessor.from_pretrained(folder, backend="pil")


@pytest.mark.exhaustive(when=lambda size: size != (77, 401))
@pytest.mark.parametrize("size", [(77, 401), (4032, 3024), (512, 512), (1023, 2051)])
def test_its_pixels(processor, size):
    sizes = {"image_size": 512, "longest_edge": 2048, "resample": 1}
    config, image = SiglipConfig("idefics3", 576, 4, **sizes), picture(*size)
    frames = SmolProcessor(config, 64, 8192).image(image).frames
    ours = np.stack([frame.patches for frame in frames]).reshape(-1, 32, 32, 3, 16, 16)
    (theirs,) = processor.image_processor([[image]])["pixel_values"]
    np.testing.assert_allclose(
        ours.transpose(0, 3, 1, 4, 2, 5).reshape(theirs.shape) / 127.5 - 1, theirs, atol=1e-6
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("made", [from_a_phone, see_through])
def test_its_logits_and_reply(folder, processor, tmp_path, made):
    data, shown = made()
    encoded, kind = (
        base64.b64encode(data).decode(),
        "image/png" if made is see_through else "image/jpeg",
    )
    url, text = f"data:{kind};base64,{encoded}", {"type": "text", "text": QUESTION}

    def turn(*parts):
        return [{"role": "user", "content": list(parts)}]

    prompt = processor.apply_chat_template(
        turn({"type": "image"}, text), add_generation_prompt=True
    )
    inputs = processor(text=prompt, images=[shown], return_tensors="np")
    logits, ids = seen_by_oracle(folder, inputs, TOKENS)
    ids = ids[: ids.index(49279) + 1] if 49279 in ids else ids  # <end_of_utterance>
    reply, greedy = (
        processor.decode(ids, skip_special_tokens=True),
        {"max_tokens": TOKENS, "temperature": 0},
    )
    assert "open" in reply.lower()

    asked = turn({"type": "image_url", "image_url": {"url": url}}, text)
    with jaxinfer.load(folder, engine={"precision": "exact"}) as llm:
        np.testing.assert_allclose(llm.logits(asked), logits, rtol=0, atol=1e-3)
        assert llm.generate(asked, **greedy).token_ids == ids
    with serving(folder, tmp_path / "log", "engine.precision=exact") as server:
        client, model = server.client(), {"model": folder.name}
        assert (
            client.chat.completions.create(messages=asked, **model, **greedy)
            .choices[0]
            .message.content
            == reply
        )
        parts = {"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}
        assert (
            client.responses.create(
                input=turn(*parts), max_output_tokens=TOKENS, temperature=0, **model
            ).output_text
            == reply
        )
        image = {"type": "image", "source": {"type": "base64", "media_type": kind, "data": encoded}}
        client = server.anthropic()
        assert (
            client.messages.create(
                messages=turn(image, text),
                max_tokens=TOKENS,
                extra_body={"temperature": 0},
                **model,
            )
            .content[0]
            .text
            == reply
        )
