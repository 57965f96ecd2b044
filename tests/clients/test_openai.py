"""Runs the unmodified `openai` package against `rrmaj serve` on a tiny model. RRMAJ_BINARY is the program."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import (
    ChatCompletion,
    ChatCompletionChunk,
    ChatCompletionMessageParam,
)

import openai

MODEL_PATH = Path(__file__).parents[1] / "fixtures/families/llama3/model.gguf"
API_KEY = "sk-test"
MESSAGES: list[ChatCompletionMessageParam] = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Name a river."},
    {"role": "assistant", "content": "The Nile."},
    {"role": "user", "content": [{"type": "text", "text": "Another one?"}]},
]


@pytest.fixture(scope="module")
def client() -> Iterator[openai.OpenAI]:
    binary = os.environ["RRMAJ_BINARY"]
    command = [binary, "serve", "-m", str(MODEL_PATH), "--agents", "2", "--port", "0"]
    environment = os.environ | {"RRMAJ_API_KEY": API_KEY}
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stderr is not None
            line = next(text for text in process.stderr if text.startswith("listening"))
            yield openai.OpenAI(
                base_url=line.split()[1],
                api_key=API_KEY,
                max_retries=0,
                http_client=openai.DefaultHttpxClient(trust_env=False),
            )
        finally:
            process.terminate()
    assert process.returncode == 0


def test_models_are_protocols(client: openai.OpenAI) -> None:
    assert {"rrmaj", "maj", "veto"} <= {model.id for model in client.models.list()}
    assert client.models.retrieve("veto").id == "veto"


@pytest.mark.parametrize("trajectory_count", [1, 3])
def test_stream_equals_response(client: openai.OpenAI, trajectory_count: int) -> None:
    extra_body = {"trajectories": trajectory_count, "chunk": 3, "contexts": ["a", "b"]}
    response = client.chat.completions.create(
        model="rrmaj",
        messages=MESSAGES,
        n=2,
        seed=1,
        max_completion_tokens=12,
        extra_body=extra_body,
    )
    ChatCompletion.model_validate(response.to_dict())
    assert response.model_extra is not None
    vote = response.model_extra["rrmaj"]["choices"][0]["vote"]
    assert len(vote["trajectories"]) == trajectory_count

    texts, usage = ["", ""], None
    for chunk in client.chat.completions.create(
        model="rrmaj",
        messages=MESSAGES,
        n=2,
        seed=1,
        max_tokens=12,
        stream=True,
        stream_options={"include_usage": True},
        extra_body=extra_body,
    ):
        usage = ChatCompletionChunk.model_validate(chunk.to_dict()).usage
        for choice in chunk.choices:
            texts[choice.index] += choice.delta.content or ""
    assert texts == [choice.message.content for choice in response.choices]
    assert usage == response.usage


def test_stream_helper_assembles_message(client: openai.OpenAI) -> None:
    with client.chat.completions.stream(
        model="maj", messages=MESSAGES, seed=1, max_tokens=400, temperature=2
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    assert message.role == "assistant"


def test_completion_accepts_batched_token_ids(client: openai.OpenAI) -> None:
    response = client.completions.create(
        model="maj", prompt=[[70, 71], [72]], max_tokens=4, stop=["\n"]
    )
    Completion.model_validate(response.to_dict())
    assert [choice.index for choice in response.choices] == [0, 1]
    assert response.usage is not None
    assert response.usage.prompt_tokens == 3


def test_errors_raise_typed_exceptions(client: openai.OpenAI) -> None:
    with pytest.raises(openai.BadRequestError) as error:
        client.chat.completions.create(model="maj", messages=MESSAGES, logprobs=True)
    assert error.value.param == "logprobs"
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=MESSAGES)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="sk-other").models.list()
