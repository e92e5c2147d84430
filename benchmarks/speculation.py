"""Measures one client's tokens/s and draft acceptance, on a task that copies from its prompt and one that does not.

python -m benchmarks.speculation URL. Run it against a real chat model, with and without --speculate ngram.
"""

import json
import sys
import time
import zlib

import requests

SOURCE = '''def mean(values):
    """The arithmetic mean of a list of numbers."""
    if not values:
        raise ValueError("the list is empty")
    return sum(values) / len(values)


def median(values):
    """The middle of a list of numbers, or the mean of its two middles."""
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return mean(ordered[middle - 1 : middle + 1])


def spread(values):
    """How far the largest of a list of numbers is from the smallest."""
    return max(values) - min(values)
'''
TASKS = {
    "edit": f"```python\n{SOURCE}```\nRename the function `spread` to `span`, and write out the whole file again.",
    "story": "Tell me a story about a lighthouse.",
}


def drafts(url):
    instances = requests.get(f"{url}/status", timeout=30).json()["instances"]
    return [sum(each[name] for each in instances) for name in ("draft_tokens", "draft_tokens_accepted")]


def main(url):
    for task, prompt in TASKS.items():
        before, times, text = drafts(url), [], ""
        body = dict(messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=200)
        body |= dict(stream=True, stream_options={"include_usage": True})
        for line in requests.post(f"{url}/v1/chat/completions", json=body, stream=True, timeout=600).iter_lines(None):
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
                times.append(time.perf_counter())
        num_tokens = event["usage"]["completion_tokens"]
        drafted, accepted = (after - earlier for after, earlier in zip(drafts(url), before, strict=True))
        print(
            f"{task}: {num_tokens} tokens at {(num_tokens - 1) / (times[-1] - times[0]):.1f} a second; "
            f"{accepted} of {drafted} drafts accepted; the text's CRC is {zlib.crc32(text.encode()):08x}"
        )


if __name__ == "__main__":
    main(sys.argv[1])
