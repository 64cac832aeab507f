"""`mdha generate`: a prompt's continuation."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from mdha._files import read_json
from mdha.errors import InputError

from .options import Backend, BundlePath, Device, KVType, Speculate, Threads, app
from .terminal import say, say_backend


@app.command()
def generate(
    bundle: BundlePath,
    prompt: Annotated[str | None, typer.Option(help="Text, or ids such as '1 2 3' without a tokenizer.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="The chat's system message.")] = None,
    features: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="In place of --prompt: a source that is no text.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="[default: the model's own, or 64]")] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. Repeat it for several.")] = None,
    n: Annotated[int, typer.Option("--n", "-n", help="How many results. Several are printed as JSON Lines.")] = 1,
    num_beams: int | None = None,
    length_penalty: float | None = None,
    min_tokens: int | None = None,
    no_repeat_ngram_size: int | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    logit_bias: Annotated[list[str] | None, typer.Option(metavar="ID=BIAS", help="Repeat it for several.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on after an end-of-text token.")] = False,
    json_schema: Annotated[str | None, typer.Option(metavar="FILE", help="A file, or the schema itself.")] = None,
    regex: Annotated[str | None, typer.Option(help="The whole output matches it.")] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=JSON", help="Any other, as in 'suppress_tokens=[5]'. null turns the model's off."),
    ] = None,
    speculate: Speculate = False,
    kv_dtype: KVType = None,
    backend: Backend = "auto",
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Continue a prompt, printing the new text as it is decoded. Options default to the model's own settings."""
    from mdha.runtime import load
    from mdha.runtime.engine.chat import next_turn
    from mdha.runtime.inputs.arrays import read_arrays
    from mdha.runtime.text.conversation import Conversation
    from mdha.runtime.text.replies import ReplyReader, joined

    if (prompt is None) == (features is None):
        raise InputError("give a --prompt, or --features for a model whose source is no text")
    if not temperature and (top_k or top_p not in (None, 1) or min_p):
        raise InputError("--top-k, --top-p and --min-p shape sampling, and decoding is greedy; give a --temperature")
    is_file = json_schema is not None and not json_schema.lstrip().startswith("{")
    flags = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "stop": stop or None,
        "n": n,
        "num_beams": num_beams,
        "length_penalty": length_penalty,
        "min_tokens": min_tokens,
        "no_repeat_ngram_size": no_repeat_ngram_size,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "logit_bias": _biases(logit_bias or []),
        "ignore_eos": ignore_eos,
        "json_schema": read_json(Path(str(json_schema))) if is_file else json_schema,
        "regex": regex,
    }
    options: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    options |= map(_option, option or [])
    if (chat and (features or options["n"] != 1)) or (system is not None and not chat):
        raise InputError("--system needs --chat, which gives one reply to a --prompt")
    with load(bundle, backend, threads=threads, device=device, speculate=speculate, kv_dtype=kv_dtype) as model:
        model.engine.require_generator()
        if features and not model.engine.manifest.takes_features:
            raise InputError("this model takes text or ids; give a --prompt")
        given = read_arrays(features) if features else model.engine.vocabulary.typed(prompt)
        if n > 1:
            results = model.generate_batch([given], max_tokens, **options)
            say_backend(model, backend)
            print(*(json.dumps(asdict(result)) for result in results), sep="\n")
            return
        messages = [{"role": role, "content": x} for role, x in (("system", system), ("user", prompt)) if x is not None]
        if chat:
            turn = next_turn(
                model.engine, Conversation.of(messages), lambda _: model.engine.settings(max_tokens, options)
            )
            (request,), reader = turn.requests(model.engine), turn.reader()
        else:
            request, reader = model.engine.request(given, model.engine.settings(max_tokens, options)), ReplyReader()
        say_backend(model, backend)
        for index, (_, update) in enumerate(model.engine.follow([request])):
            if model.engine.tokenizer:
                delta = joined(reader.read(update.text, update.last))
                print(end=delta.get("reasoning", ""), file=sys.stderr, flush=True)
                sys.stdout.write(delta["content"])
            elif update.token is not None:
                sys.stdout.write(" " * bool(index) + str(update.token))
            sys.stdout.flush()
    print()
    if request.settings.constrained and request.updates[-1].finish_reason == "length":
        limit = "--max-tokens" if len(request.generated) == max_tokens else "the export's --max-length"
        say(f"warning: the output was cut at {len(request.generated)} tokens, so it may not match; raise {limit}")


def _biases(given: list[str]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, bias in (text.split("=") for text in given)}
    except ValueError:
        raise InputError("--logit-bias takes ID=BIAS, such as 13=-100") from None


def _option(text: str) -> tuple[str, Any]:
    from mdha.runtime.engine.settings import Options

    name, _, value = text.partition("=")
    if name not in Options.__annotations__:
        raise InputError(f"there is no option {name!r:.40}; choose from {', '.join(Options.__annotations__)}")
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError):
        return name, value  # a word, such as never
