"""`carpool inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from carpool_server.cli.common import options
from carpool_server.cli.common.errors import UserError, user_mistakes
from carpool_server.cli.common.options import flag, numbers, within
from carpool_server.cli.common.terminal import say, say_json


def inspect(
    paths: options.Paths = None,
    config: options.Config = None,
    model_config_file: Annotated[
        Path | None,
        flag("--model_config_file", "FILE", "TF Serving's list of models, such as models.config."),
    ] = None,
    seconds: Annotated[
        float, flag("--seconds", "S", "The most time to spend timing, in all. 0 skips it.")
    ] = 10,
    file: options.SampleFile = None,
    length: Annotated[
        str | None,
        flag("--length", "N,...", "Sizes for the free dimensions of made-up inputs."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's signatures, and whether batching helps.

    Models load as they would in a server, so on a TF Serving or Triton repository this is a dry
    run of the move. The exit code is 1 if a model would be refused, or fails every run.

    \b
    Examples:
      carpool inspect model.onnx
      carpool inspect hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --length 16,256
      carpool inspect my_pipeline its_first_model.onnx its_second_model
      carpool inspect /models --config server.toml --seconds 0 --json
      carpool inspect --model_config_file=models.config --seconds 0
    """
    from carpool_server.cli.common.sources import given_sources
    from carpool_server.cli.inspect import report
    from carpool_server.cli.inspect.dry_run import dry_run
    from carpool_server.cli.inspect.findings import examine, never_answering
    from carpool_server.cli.inspect.model_list import unread_lists, with_listed_models
    from carpool_server.settings import read_server_settings

    with user_mistakes():
        within("--seconds", seconds, 0, options.MAX_SECONDS)
        lengths = numbers("--length", length, int, options.MAX_LENGTH) if length else []
        settings = read_server_settings(config)
        if model_config_file:
            settings = with_listed_models(settings, model_config_file)
        sources = given_sources("inspect", paths or [], settings)
        hints = [] if model_config_file else unread_lists(sources)
        with dry_run(sources, settings) as loaded:
            loaded.warnings.extend(hints)
            problems = [*loaded.errors, *map(str, loaded.faults)]
            if not loaded.versions and (not problems or (len(problems) == 1 and not as_json)):
                raise UserError([*problems, *loaded.warnings, "no model was found"][0])
            findings = examine(loaded.versions, file, lengths, seconds)
            failing = never_answering(loaded.versions)
            loaded.errors.extend(failing)
    if as_json:
        say_json(report.as_json(loaded, findings))
    else:
        say(*report.as_text(loaded, findings))
    raise typer.Exit(1 if problems or failing else 0)
