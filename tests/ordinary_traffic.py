"""Synthetic benign API traffic, generated with a seed from Python's documentation and source. No user sent it."""

import argparse
import inspect
import random
import re
from itertools import count, cycle, islice
from pydoc_data.topics import topics

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SENTENCES = [
    sentence for sentence in re.split(r"(?<=[.?]) ", " ".join(" ".join(topics.values()).split())) if len(sentence) < 400
]
CODE = inspect.getsource(argparse)
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


def create_message(role, text):
    return {"role": role, "content": text}


def sample_phrase(rng, min_words, max_words):
    words = rng.choice(SENTENCES).split()
    return " ".join(words[: rng.randint(min_words, max_words)])


def generate_long_chats(rng):
    while True:
        messages = [create_message("system", "Answer briefly.")]
        for _ in range(rng.randint(1, 30)):
            messages = [*messages, create_message("user", rng.choice([rng.choice(SENTENCES), "Go on.", "Why?"]))]
            yield CHAT, {"messages": messages, "stream": True, "max_tokens": rng.choice([None, 8, 256])}
            messages = [*messages, create_message("assistant", rng.choice(SENTENCES))]


def generate_agent_calls(rng):
    while True:
        messages = [create_message("user", rng.choice(SENTENCES))]
        for step in range(rng.randint(2, 20)):
            yield CHAT, {"messages": messages, "tools": TOOLS}
            call = {"id": str(step), "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
            result = create_message("tool", rng.choice(SENTENCES)) | {"tool_call_id": str(step)}
            messages = [*messages, create_message("assistant", None) | {"tool_calls": [call]}, result]


def generate_chat_classification(rng):
    while True:
        messages = [
            create_message("system", "Is this about Python? Say yes or no."),
            create_message("user", sample_phrase(rng, 1, 40)),
        ]
        yield CHAT, {"messages": messages, "max_tokens": 1}


def generate_suffix_classification(rng):
    while True:
        yield (
            CHAT,
            {"messages": [create_message("user", f"Give the topic of: {sample_phrase(rng, 2, 12)}")], "max_tokens": 1},
        )


def generate_biased_classification(rng):
    """`logit_bias` restricts the output to each task's labels."""
    tasks = [(rng.choice(SENTENCES), {str(rng.randrange(9999)): 100 for _ in range(3)}) for _ in range(20)]
    while True:
        task, labels = rng.choice(tasks)
        prompt = f"{task}\nText: {sample_phrase(rng, 1, 20)}\nLabel:"
        yield COMPLETIONS, {"prompt": prompt, "max_tokens": 1, "logit_bias": labels, "logprobs": 5}


def generate_batched_classification(rng):
    while True:
        yield COMPLETIONS, {"prompt": [f"{rng.choice(SENTENCES)}\nTrue?" for _ in range(32)], "max_tokens": 2}


def generate_numbered_tickets(rng):
    for number in count(rng.randrange(1000)):
        yield CHAT, {"messages": [create_message("user", f"Is ticket {number} urgent?")], "max_tokens": 1}


def generate_common_questions(rng):
    questions = rng.sample(SENTENCES, 12)
    while True:
        yield CHAT, {"messages": [create_message("user", rng.choice(questions))], "max_tokens": 1}


def generate_majority_votes(rng):
    while True:
        question = rng.choice(SENTENCES)
        for seed in range(5):
            yield CHAT, {"messages": [create_message("user", question)], "max_tokens": 1, "seed": seed}


def generate_image_labels(rng):
    while True:
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{rng.randbytes(24).hex()}"}}
        yield CHAT, {"messages": [create_message("user", [{"type": "text", "text": "A cat?"}, image])], "max_tokens": 1}


def generate_code_completions(rng):
    """An editor sends a new request after a few keystrokes, or when a suggestion is accepted."""
    while True:
        cursor, max_tokens = rng.randrange(3000, len(CODE) - 5000), rng.choice([16, 32, 128])
        start = cursor - 3000
        for _ in range(rng.randint(5, 80)):
            cursor += rng.choice([1, 1, 1, 2, 3, 8, 30, -2])
            editor_context = {"prompt": CODE[start:cursor], "suffix": CODE[cursor + 40 : cursor + 400]}
            yield COMPLETIONS, editor_context | {"max_tokens": max_tokens, "stop": ["\n"]}


def add_retries(requests, rng):
    for request in requests:
        yield from [request] * (rng.randint(2, 6) if rng.random() < 0.1 else 1)


WORKLOADS = [
    generate_long_chats,
    generate_agent_calls,
    generate_chat_classification,
    generate_suffix_classification,
    generate_biased_classification,
    generate_batched_classification,
    generate_numbered_tickets,
    generate_common_questions,
    generate_majority_votes,
    generate_image_labels,
    generate_code_completions,
]


def generate_traffic(requests, seed=0):
    """Yield (API key, path, body). Each workload has its own API key, and one more key sends a mix of all of them."""
    rng = random.Random(seed)
    clients = {workload.__name__.removeprefix("generate_"): add_retries(workload(rng), rng) for workload in WORKLOADS}
    mixed_streams = [add_retries(workload(rng), rng) for workload in WORKLOADS]
    clients["everything"] = (next(rng.choice(mixed_streams)) for _ in count())
    for key in islice(cycle(clients), requests):
        yield key, *next(clients[key])
