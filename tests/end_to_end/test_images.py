"""Real SmolVLM, launched with Ray, reads a word from a picture."""

import anthropic
import openai
import pytest

from launcher.accuracy.pictures import draw_words
from tests.deployments import deploy
from tests.tiny_vision import data_url

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What word is written in the image?"}


@pytest.mark.slow
def test_smolvlm_reads_a_word_through_both_clients_and_the_handoff():
    """A wide picture has only five tiles, where a square one has 17."""
    with deploy("--model", MODEL, "--kv-cache-memory", "256MiB", "--local-prefill-tokens", 0) as deployment:
        image = {"type": "image_url", "image_url": {"url": data_url(draw_words("ELEPHANT", (800, 200)))}}
        completion = openai.OpenAI(base_url=f"{deployment.url}/v1", api_key="none").chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": [image, QUESTION]}], max_tokens=16, temperature=0
        )
        data = data_url(draw_words("WINDOW", (800, 200))).partition(",")[2]
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        message = anthropic.Anthropic(base_url=deployment.url, api_key="none").messages.create(
            model=MODEL,
            messages=[{"role": "user", "content": [image, QUESTION]}],
            max_tokens=16,
            extra_body={"temperature": 0},
        )
        status = deployment.status()
    assert "elephant" in completion.choices[0].message.content.lower()
    assert "window" in message.content[0].text.lower()
    assert status["engine"] == "native"
    assert {each["role"]: each["image_tokens_encoded"] for each in status["instances"]} == {"prefill": 640, "decode": 0}
