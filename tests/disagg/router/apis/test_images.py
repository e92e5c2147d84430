"""Images through the three APIs, on a tiny Qwen3.5: their forms, their files, their limits and their URLs."""

import base64
import io
import json
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import numpy as np
import openai
import pytest
import requests
from PIL import ExifTags, Image, ImageOps

from disagg.router import limits
from disagg.router.apis.images import files, request_images
from disagg.router.body import SplitBody, parse_body
from tests.answers import together
from tests.deployments import eventually
from tests.local_stack import events, local_stack
from tests.tiny_vision import SLOT, chat, data_url, file_bytes, picture, user

PICTURE = picture(70, 50)
URL = data_url(PICTURE)
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}}
TRUNCATED = file_bytes(Image.effect_noise((90, 90), 50))[:3000]


@pytest.fixture(scope="module")
def stack(tiny_vision):
    with local_stack(tiny_vision("qwen3.5-moe"), router={"allowed_media_domains": ("127.0.0.1",)}) as stack:
        yield stack


def linked(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def refusal(stack, messages, **options):
    reply = stack.post("/v1/chat/completions", messages=messages, max_tokens=2, **options)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


@pytest.fixture
def decoded(monkeypatch):
    """The files that the router decodes."""
    seen, decode = [], files.decode
    monkeypatch.setattr(files, "decode", lambda file: seen.append(file) or decode(file))
    return seen


# The APIs


@pytest.mark.parametrize("in_tool_result", [False, True])
def test_the_three_apis_give_one_answer_and_one_count(stack, in_tool_result):
    as_chat = [user("See:", PICTURE)]
    as_items = [{"type": "input_text", "text": "See:"}, {"type": "input_image", "image_url": URL, "detail": "auto"}]
    as_blocks = [{"type": "text", "text": "See:"}, BLOCK]
    items, blocks = [{"role": "user", "content": as_items}], [{"role": "user", "content": as_blocks}]
    if in_tool_result:  # this template leaves out a tool's images, as some published ones do
        question = {"role": "user", "content": "Look."}
        call = {"id": "c", "type": "function", "function": {"name": "shot", "arguments": "{}"}}
        as_chat = [question, {"role": "assistant", "tool_calls": [call]}, as_chat[0] | {"role": "tool"}]
        items = [
            question,
            {"type": "function_call", "call_id": "c", "name": "shot", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": as_items},
        ]
        blocks = [
            question,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "shot", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": as_blocks}]},
        ]
    expected = chat(stack, as_chat, ignore_eos=False, max_tokens=16)
    text, count = expected["message"]["content"], expected["usage"]["prompt_tokens"]
    assert expected["prompt"].count(SLOT) == 6 * 9
    assert stack.post("/tokenize", messages=as_chat).json()["tokens"] == expected["prompt"]

    responses = openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none").responses
    response = responses.create(model="tiny", input=items, temperature=0, max_output_tokens=16)
    assert (response.output_text, response.usage.input_tokens) == (text, count)
    assert responses.input_tokens.count(model="tiny", input=items).input_tokens == count

    messages = anthropic.Anthropic(base_url=stack.url, api_key="none").messages
    message = messages.create(model="tiny", messages=blocks, max_tokens=16, extra_body={"temperature": 0})
    assert message.content[0].text == text
    assert messages.count_tokens(model="tiny", messages=blocks).input_tokens == count


def test_typed_image_tokens_stay_text(stack):
    typed = "<boi><image><eoi>"
    assert SLOT not in chat(stack, [user(typed), user(typed, role="assistant"), user("?")])["prompt"]
    assert chat(stack, [user(typed, PICTURE, typed)])["prompt"].count(SLOT) == 6 * 9


def test_a_part_may_carry_the_other_types_field_empty(stack):
    """Clients in typed languages send every field of their one struct for parts."""
    text, image = user("See:", PICTURE)["content"]
    content = [text | {"image_url": {}}, image | {"text": None}]
    assert (
        chat(stack, [{"role": "user", "content": content}])["prompt"] == chat(stack, [user("See:", PICTURE)])["prompt"]
    )


def test_results_that_are_put_in_their_calls_order_keep_their_images(stack):
    calls = [{"id": name, "type": "function", "function": {"name": "shot", "arguments": "{}"}} for name in "ab"]
    asked = [user("Look."), {"role": "assistant", "tool_calls": calls}]
    results = [user(picture(40, 40, seed), role="tool") | {"tool_call_id": name} for seed, name in enumerate("ab")]
    in_order, reordered = chat(stack, asked + results), chat(stack, asked + results[::-1], cache_salt="other")
    assert reordered["logprobs"] == pytest.approx(in_order["logprobs"], abs=1e-4)


@pytest.mark.parametrize("kind", ["video_url", "input_audio"])
def test_video_and_audio_get_a_400_that_says_so(stack, kind):
    messages = [{"role": "user", "content": [{"type": kind, kind: {"url": "data:"}}]}]
    assert "video or audio" in refusal(stack, messages)
    assert "video or audio" in refusal(stack, linked("data:video/mp4;base64,AAAA"))
    for path, body in (
        ("/v1/responses", dict(input=messages)),
        ("/v1/messages", dict(messages=messages, max_tokens=1)),
    ):
        reply = stack.post(path, **body)
        assert reply.status_code == 400 and "video and audio" in reply.text


def test_truncation_drops_whole_images_and_cuts_none(stack):
    kept = chat(stack, [user("a" * 9, PICTURE, "?")])["usage"]["prompt_tokens"] - 10
    plain, after_image = (
        chat(stack, [user(*first, "a" * 9, PICTURE, "?")], truncate_prompt_tokens=kept)
        for first in ([], [picture(9, 9)])
    )
    assert after_image["logprobs"] == pytest.approx(plain["logprobs"], abs=1e-4)
    assert "within the image at messages.0.content.0" in refusal(stack, [user(PICTURE)], truncate_prompt_tokens=30)


# Caching


def test_two_images_share_only_the_blocks_before_them(stack):
    text = "Some shared words. " * 4
    answers = [chat(stack, [user(text, picture(64, 64, seed), "?")], cache_salt="two") for seed in (1, 2, 3)]
    alone = chat(stack, [user(text, picture(64, 64, 3), "?")], cache_salt="alone")
    assert answers[2]["usage"]["prompt_tokens_details"]["cached_tokens"] == alone["prompt"].index(SLOT) // 16 * 16
    assert answers[2]["logprobs"] == pytest.approx(alone["logprobs"], abs=1e-4)
    assert answers[1]["logprobs"] != pytest.approx(alone["logprobs"], abs=1e-2)


def test_a_later_turn_decodes_and_encodes_only_its_own_image(stack, decoded):
    """The first turn's prefix hit ends within its image."""
    first, second = picture(64, 64, 11), picture(64, 64, 12)
    turn = [user("Look at this one", first)]
    prompt = chat(stack, turn)["prompt"]
    turn += [{"role": "assistant", "content": "Yes."}, user(second)]
    encoded = stack.total("image_tokens_encoded")
    later = chat(stack, turn)
    assert prompt[later["usage"]["prompt_tokens_details"]["cached_tokens"]] == SLOT
    assert decoded == [file_bytes(first), file_bytes(second)]
    assert stack.total("image_tokens_encoded") == encoded + 64
    assert later["logprobs"] == pytest.approx(chat(stack, turn, cache_salt="anew")["logprobs"], abs=1e-4)


def test_choices_and_repeats_share_one_encoding_and_tenants_do_not(stack, decoded):
    image, encoded = picture(64, 64, 21), stack.total("image_tokens_encoded")
    chat(stack, [user(image, image)], n=3)
    assert (len(decoded), stack.total("image_tokens_encoded")) == (1, encoded + 64)
    chat(stack, [user(image, image)], cache_salt="another")
    assert (len(decoded), stack.total("image_tokens_encoded")) == (2, encoded + 128)


# Files


def rotated(orientation, format):
    """A file that is PICTURE once it is upright."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = PICTURE.transpose(files.UPRIGHT[{6: 8, 8: 6}.get(orientation, orientation)])
    return file_bytes(stored, format, exif=exif, lossless=True)


def with_exif_last(png):
    """As ImageMagick writes it."""
    start, pixels = png.index(b"eXIf") - 4, png.index(b"IDAT") - 4
    return png[:start] + png[pixels:-12] + png[start:pixels] + png[-12:]


def with_holes():
    holes = PICTURE.convert("RGBA")
    holes.paste((0, 0, 0, 0), (0, 0, 30, 30))
    return holes


GREY = PICTURE.convert("L")
ON_WHITE = Image.alpha_composite(Image.new("RGBA", PICTURE.size, "white"), with_holes()).convert("RGB")
AS_PEOPLE_HAVE_THEM = {
    "webp": (file_bytes(PICTURE, "WEBP", lossless=True), PICTURE),
    "rotated webp": (rotated(8, "WEBP"), PICTURE),
    "rotated png, with its EXIF last": (with_exif_last(rotated(6, "PNG")), PICTURE),
    "animated gif": (file_bytes(PICTURE, "GIF", save_all=True, append_images=[picture(70, 50, 1)]), PICTURE),
    "bmp": (file_bytes(PICTURE, "BMP"), PICTURE),
    "grey": (file_bytes(GREY), GREY.convert("RGB")),
    "16-bit grey": (file_bytes(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY.convert("RGB")),
    "palette": (file_bytes(PICTURE.quantize()), PICTURE),
    "transparent": (file_bytes(with_holes()), ON_WHITE),
    "transparent gif": (file_bytes(with_holes(), "GIF"), None),
    "one pixel": (file_bytes(Image.new("1", (1, 1), 1)), Image.new("RGB", (1, 1), "white")),
    "one row": (file_bytes(Image.new("L", (5000, 1), 9)), Image.new("RGB", (5000, 1), (9, 9, 9))),
    "cmyk jpeg": (file_bytes(PICTURE.convert("CMYK"), "JPEG"), None),
    "rotated jpeg": (rotated(6, "JPEG"), None),
}


@pytest.mark.parametrize("name", AS_PEOPLE_HAVE_THEM)
def test_a_file_gives_the_answer_of_a_clean_png(stack, name):
    file, clean = AS_PEOPLE_HAVE_THEM[name]
    if clean is None:  # the format is lossy
        clean = files.decode(file)
        assert np.abs(np.asarray(clean, int) - np.asarray(ON_WHITE if "gif" in name else PICTURE)).mean() < 20
    answer, expected = (chat(stack, [user(each)], max_tokens=2) for each in (file, clean))
    assert answer["prompt"] == expected["prompt"]
    assert answer["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_every_orientation_is_read_as_pillow_reads_it(orientation):
    file = rotated(orientation, "PNG")
    assert files.read_size(file) == PICTURE.size
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert files.decode(file).tobytes() == upright.tobytes() == PICTURE.tobytes()


@pytest.mark.slow
def test_a_phones_48_megapixels_in_a_body_beyond_the_limit_for_text(stack):
    photo = Image.blend(picture(8064, 6048), Image.effect_noise((8064, 6048), 30).convert("RGB"), 0.3)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = file_bytes(photo, "JPEG", exif=exif, quality=85)
    assert len(file) > limits.MAX_BODY_BYTES
    clean = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).resize((80, 104), Image.Resampling.BICUBIC)
    assert chat(stack, [user(file)])["logprobs"] == pytest.approx(chat(stack, [user(clean)])["logprobs"], abs=1e-4)


def test_base64_may_be_wrapped_url_safe_or_unpadded(monkeypatch):
    monkeypatch.setattr(files, "SLICE_CHARACTERS", 50)
    for file in (TRUNCATED[:length] for length in (1000, 1001, 1002)):
        for text in (base64.encodebytes(file), base64.urlsafe_b64encode(file).rstrip(b"=")):
            assert files.file_of(f"data:image/png;base64,{text.decode()}") == file


def bomb(side):
    """A PNG whose header claims this size."""
    file = file_bytes(Image.new("1", (8, 8)))
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        (data_url(TRUNCATED), "is damaged"),
        (data_url(b"<svg/>"), "is not a PNG"),
        (data_url(b""), "is not a PNG"),
        ("data:image/png;base64,!!!!", "is not valid base64"),
        ("data:image/png,abc", "is not a base64 data URL"),
        (data_url(bomb(9000)), "has 9000 x 9000 pixels"),
        (data_url(bomb(60000)), "has too many pixels"),
    ],
    ids=lambda each: each[:24],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_file_gets_a_400_that_names_it(stack, url, problem, stream, decoded):
    assert f"image at messages.1.content.0 {problem}" in refusal(
        stack, [user("Hello " * 50), *linked(url)], stream=stream
    )
    assert len(decoded) == (problem == "is damaged")
    stack.wait_until_idle()


def test_the_other_apis_name_a_bad_file_by_their_own_paths(stack):
    bad = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [BLOCK, bad]}
    reply = stack.post("/v1/messages", system="Hi", messages=[{"role": "user", "content": [result]}], max_tokens=1)
    assert reply.status_code == 400 and "at messages.0.content.0.content.1 is not" in reply.text
    image = {"type": "input_image", "image_url": data_url(TRUNCATED)}
    reply = stack.post("/v1/responses", input=[{"type": "function_call_output", "call_id": "c", "output": [image]}])
    assert reply.status_code == 400 and "at input.0.output.0 is damaged" in reply.text
    reply = stack.post("/v1/responses", input=[{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}])
    assert reply.status_code == 400 and "file_id: this server stores no files" in reply.text


@pytest.mark.parametrize(
    ("limit", "value", "named"),
    [
        ("MAX_IMAGES", 1, "has 2 images"),
        ("MAX_IMAGE_BYTES", 50, "is larger than"),
        ("MAX_REQUEST_PIXELS", 5000, "in all"),
    ],
)
def test_limits(stack, monkeypatch, limit, value, named):
    monkeypatch.setattr(limits, limit, value)
    assert named in refusal(stack, [user(PICTURE, PICTURE)], cache_salt=limit)


def test_too_many_image_tokens_exceed_the_context(stack, decoded):
    reply = stack.post("/v1/chat/completions", messages=[user(*[PICTURE] * 40)])
    assert reply.json()["error"]["code"] == "context_length_exceeded" and not decoded


def test_only_images_may_take_a_body_over_the_limit_for_text(stack, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 10_000)
    assert chat(stack, [user(file_bytes(PICTURE, "BMP"))])["prompt"].count(SLOT) == 6 * 9
    assert stack.post("/v1/chat/completions", messages=[user("a" * 10_000)]).status_code == 413


@pytest.mark.parametrize("text", ["A" * 5000, "é/\n" * 2000, "A" * 5000 + '"url":"' + "B" * 5000, "A" * 5000 + "\\"])
def test_a_body_that_is_parsed_in_parts_is_the_same(text):
    body = {"data": text, "messages": [{"url": text, "text": text, 'x"url': [{"image_url": text}]}], "url": "short"}
    for data in (json.dumps(body).replace("/", "\\/"), json.dumps(body, indent=1, ensure_ascii=False)):
        split = SplitBody(data.encode())
        parsed = parse_body(split.rest)
        split.restore(parsed)
        assert parsed == body and (split.file_bytes > 0) == ('"' not in text)


def test_a_stream_goes_on_while_an_image_is_decoded(stack, monkeypatch):
    began, may_end, decode = threading.Event(), threading.Event(), files.decode
    monkeypatch.setattr(files, "decode", lambda file: began.set() or (may_end.wait(60) and decode(file)))

    def stream():
        assert began.wait(60)
        chunks = list(events(stack.post(prompt="Hello", max_tokens=9, ignore_eos=True, stream=True)))
        may_end.set()
        return chunks[-1]["choices"][0]

    answers = together(lambda ask: ask(), [stream, lambda: chat(stack, [user(picture(33, 33, 31))])])
    assert [answer["finish_reason"] for answer in answers] == ["length", "length"]


@pytest.mark.parametrize(("mode", "format"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG")])
def test_a_photos_buffer_is_not_allocated_under_the_gil(monkeypatch, mode, format):
    """Pillow's `core.new` clears the buffer while it holds the GIL. `Image.new` uses `core.fill`, which releases it."""
    file = file_bytes(PICTURE.convert(mode), format)
    expected = Image.open(io.BytesIO(file)).convert("RGB").tobytes()
    monkeypatch.delattr(Image.core, "new")
    assert files.decode(file).tobytes() == expected


def test_an_abandoned_request_leaves_the_decoders_queue(stack, monkeypatch, decoded):
    """Its file would otherwise wait there outside the memory budget, and delay other requests' images."""
    decoders, is_free, jobs = ThreadPoolExecutor(1), threading.Event(), []
    submit = decoders.submit
    submit(is_free.wait, 60)
    monkeypatch.setattr(decoders, "submit", lambda *arguments: jobs.append(submit(*arguments)) or jobs[-1])
    monkeypatch.setattr(request_images, "_decoders", decoders)
    with closing(HTTPConnection(stack.url.removeprefix("http://"))) as client:
        client.request("POST", "/v1/chat/completions", json.dumps({"messages": [user(picture(33, 33, 32))]}))
        eventually(lambda: jobs)
    try:
        eventually(jobs[0].cancelled, 30)
    finally:
        is_free.set()
    decoders.shutdown()
    assert not decoded


# URLs


@contextmanager
def image_host(address):
    """Yields its URL, and the paths that it has been asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            target = self.path if self.path == "/loop" else self.path.partition("?to=")[2]
            self.send_response(302 if target else 200 if self.path == "/picture" else 404)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(file_bytes(PICTURE))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer((address, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://{address}:{server.server_port}", asked
        finally:
            server.shutdown()


def test_urls_are_fetched_only_from_allowed_hosts_redirects_included(stack, tmp_path, monkeypatch):
    expected = chat(stack, [user(PICTURE)])["logprobs"]
    PICTURE.save(tmp_path / "local.png")
    with image_host("127.0.0.1") as (allowed, asked), image_host("127.0.0.2") as (other, asked_of_other):
        assert requests.get(f"{other}/picture", timeout=5).ok and asked_of_other.pop()
        for url in (f"{allowed}/picture", f"{allowed}/?to=/picture"):
            assert chat(stack, linked(url))["logprobs"] == pytest.approx(expected, abs=1e-4)
        for url, problem in {
            f"{other}/picture": "has a URL on 127.0.0.2",
            other.replace("//", "//127.0.0.1@") + "/picture": "has a URL on 127.0.0.2",
            f"{allowed}/?to={other}/picture": "redirects to a URL on 127.0.0.2",
            f"{allowed}/?to=file://{tmp_path}/local.png": "reads no local files",
            f"file://{tmp_path}/local.png": "reads no local files",
            f"{tmp_path}/local.png": "reads no local files",
            f"{allowed}/loop": "redirects more than 5 times",
            f"{allowed}/missing": "status 404",
            "http://[": "malformed",
        }.items():
            assert problem in refusal(stack, linked(url))
        monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 50)
        assert "is larger than" in refusal(stack, linked(f"{allowed}/picture"))
        assert asked.count("/loop") == 6 and not asked_of_other
    assert "could not be fetched" in refusal(stack, linked(f"{allowed}/picture"))


def test_a_long_url_is_refused_unparsed(stack):
    """yarl keeps the URLs that it has parsed, outside the memory budget. Base64 without its prefix is such a URL."""
    assert "data:image/png;base64," in refusal(stack, linked(base64.b64encode(bytes(10_000)).decode()))


def test_no_url_is_fetched_by_default(tiny_vision):
    with local_stack(tiny_vision("smolvlm"), {"colocated-0": {}}) as stack, image_host("127.0.0.1") as (url, asked):
        assert "--allowed-media-domains" in refusal(stack, linked(f"{url}/picture")) and not asked
