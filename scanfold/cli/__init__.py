"""The `scanfold` command. JAX is imported only once a command runs, so that `--help` answers at once."""

import gc
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import click

from scanfold.cli import flags

EMPTY_PROMPT = "The prompt is empty. Give one after the model's name, or on standard input."


class Commands(click.Group):
    """Turns bad input into one line on standard error."""

    def invoke(self, context: click.Context) -> Any:
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"  # type: ignore[assignment]
        try:
            return super().invoke(context)
        except click.UsageError as error:
            raise click.ClickException(f"{error.format_message()} See --help.") from None
        except BrokenPipeError:
            raise  # click exits quietly
        except (ValueError, OSError, MemoryError) as error:
            raise click.ClickException(" ".join(str(error).split())) from None
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise click.ClickException(
                "Out of memory. Lower --max-len, or use --quantize or a smaller model."
            ) from None


def use_compilation_cache() -> None:
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "scanfold" / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # ours compile in about a second


def check_raw(raw: bool, system: str | None) -> None:
    if raw and system is not None:
        raise ValueError("--system needs the chat template. Leave out either it or --raw.")


def read_standard_input() -> str:
    if sys.stdin.isatty():
        click.echo("Type the prompt, then Ctrl-D.", err=True)
    prompt = click.open_file("-", encoding="utf-8-sig", errors="surrogateescape").read().rstrip("\n")
    if re.search("[\0\udc80-\udcff]", prompt):
        raise ValueError("The prompt on standard input is not UTF-8. Save it as UTF-8.")
    if not prompt.strip():
        raise ValueError(EMPTY_PROMPT)
    return prompt


@click.group(cls=Commands, context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="scanfold")
def main() -> None:
    """Run language models. MODEL is a name on the Hugging Face hub, or a folder."""
    gc.set_threshold(50_000)  # importing and tracing make millions of objects, and few cycles


@main.command()
@flags.engine_options
@click.argument("prompt", required=False)
@flags.raw_option
@click.option("--record", type=click.Path(dir_okay=False, writable=True), help="Write a log for `scanfold replay`.")
@flags.reply_options
def generate(prompt: str | None, raw: bool, record: str | None, **options: Any) -> None:
    """Stream a reply to PROMPT, or to standard input."""
    if prompt is not None and not prompt.strip():
        raise ValueError(EMPTY_PROMPT)
    check_raw(raw, options["system"])
    gc.disable()  # one reply leaves too little garbage to repay looking for it
    click.get_current_context().call_on_close(gc.enable)
    use_compilation_cache()
    from scanfold.cli.setup import Setup
    from scanfold.cli.talk import Talk

    with Setup.of(options) as setup:
        Talk(setup, **options).answer(prompt or read_standard_input(), raw, record)


@main.command()
@flags.engine_options
@flags.reply_options
def chat(**options: Any) -> None:
    """Talk with a model. Ctrl-C stops a reply, and Ctrl-D ends the chat."""
    use_compilation_cache()
    from scanfold.cli.setup import Setup
    from scanfold.cli.talk import Talk

    with Setup.of(options) as setup:
        Talk(setup, **options).converse()


@main.command()
@flags.engine_options
@click.argument("source", metavar="IN", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("target", metavar="OUT", type=click.Path(dir_okay=False, writable=True, path_type=Path))
@flags.size_options
@flags.raw_option
@flags.reply_options
def batch(source: Path, target: Path, raw: bool, system: str | None, **options: Any) -> None:
    """Reply to every line of IN, in order, as JSON Lines in OUT. Run it again to go on after an interruption.

    IN has one prompt a line. If it is named .jsonl or .json, it has objects with "prompt" or "messages".
    """
    check_raw(raw, system)
    use_compilation_cache()
    from scanfold import Sampling
    from scanfold.cli.batch import SAMPLING_KEYS, Job, run
    from scanfold.cli.setup import Setup

    Sampling(**{key: options[key] for key in SAMPLING_KEYS})  # a bad flag is one error, and not one for each line
    sizes = {name: options.pop(name) for name in ("max_batch", "cache_tokens")}
    with Setup.of(options) as setup:
        if not raw:  # a missing template is one error too
            setup.tokenizer.chat([{"role": "user", "content": "."}])
        settings = raw, system, options | {"stop": options["stop_strings"]}
        summary = run(source, target, lambda: Job(setup.engine(**sizes, warm_up=False), setup.tokenizer, *settings))
    click.echo(summary, err=True)


@main.command()
@flags.engine_options
@flags.size_options
@click.option("--host", default="127.0.0.1", help="Only this machine can reach the default.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes any that is free.")
@click.option("--api-key", envvar="SCANFOLD_API_KEY", show_envvar=True, help="Clients must send it as a bearer token.")
@click.option("--allow-origin", "origins", multiple=True, help="A web page that may call it. May be repeated.")
@click.option("--max-queue", type=click.IntRange(min=0), default=1024, help="Replies that may wait for their turn.")
@click.option("--chunk-size", type=click.IntRange(min=1), default=512, help="The most tokens in a step.")
def serve(host: str, port: int, api_key: str | None, origins: tuple[str, ...], max_queue: int, **options: Any) -> None:
    """Serve OpenAI's API. SIGTERM or Ctrl-C lets running requests finish."""
    try:
        from scanfold.server import listen
        from scanfold.server.app import make_app
        from scanfold.server.service import Service
    except ModuleNotFoundError as error:
        raise ValueError(f"The server needs {error.name}. Run: pip install 'scanfold[server]'") from None
    use_compilation_cache()
    from scanfold.cli.setup import Setup

    with Setup.of(options, drains=True) as setup, listen.bound(host, port) as socket:
        service = Service(setup.model, max_queue)
        listen.serve(
            make_app(service, api_key, origins),
            socket,
            lambda: service.start(setup.tokenizer, setup.engine(**options)),
            service.close,
            bool(api_key),
        )


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--model", help="Another model, or the same one in another place.  [default: the log's]")
@click.option("--html", type=click.Path(dir_okay=False, writable=True), help="Write a page of the tokens' logprobs.")
@click.option("--dtype", help="float32, bfloat16 or float16.  [default: the log's]")
@flags.kernel_options
def replay(file: str, model: str | None, html: str | None, dtype: str | None, mesh: str | None, **options: Any) -> None:
    """Run a log of `generate --record` again. Prints "identical", or what differs and then exits with 1."""
    use_compilation_cache()
    import scanfold as sf
    from scanfold.cli.hosts import make_mesh
    from scanfold.engine.replay import Log

    log = Log.read(file)
    if not (name := model or log.name):
        raise ValueError(f"{file} does not say where its model is. Give --model.")
    options |= {key: log.setup.get(key) for key in ("quantize", "kv_dtype")} | {"mesh": make_mesh(mesh)}
    result = sf.replay(file, sf.load(name, dtype or log.model["dtype"], **options))
    click.echo(result)
    if html:
        Path(html).write_text(result.html(sf.load_tokenizer(name)), encoding="utf-8")
    sys.exit(0 if result.identical else 1)


@main.command()
@flags.model_options
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="The best of so many is reported.")
def bench(model: str, rounds: int, mesh: str | None, **options: Any) -> None:
    """Measure decode and prefill speed."""
    use_compilation_cache()
    from scanfold import load
    from scanfold.cache.names import nbytes
    from scanfold.cli.hosts import make_mesh
    from scanfold.engine.speed import CASES, tokens_per_second

    loaded = load(model, mesh=make_mesh(mesh), **options)
    click.echo(f"{model}: {nbytes(loaded) / 1e6:.0f} MB of {loaded.quantize or loaded.dtype}, {loaded.kernels} kernels")
    for title, case in CASES.items():
        speeds = [tokens_per_second(loaded, case, 1024) for _ in range(rounds + 1)]  # the first round compiles
        click.echo(f"{title}: {max(speeds):.1f} tokens a second")


@main.command()
@click.argument("model", required=False)
@flags.load_options
@click.option("--device-gb", type=click.FloatRange(min=0), default=80, help="Each device's memory, for --mesh.")
def doctor(model: str | None, mesh: str | None, device_gb: float, **options: Any) -> None:
    """Print versions, devices, the chosen kernels and their checks, for a bug report.

    With --mesh, print what each device would hold instead. That reads only MODEL's config, and needs no devices.
    """
    from scanfold.cli.doctor import memory_plan, report

    for line in report(model, **options) if mesh is None else memory_plan(model, mesh, device_gb * 1e9, **options):
        click.echo(line)
