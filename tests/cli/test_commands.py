"""The command line's help, defaults and error messages."""

import inspect
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

import siamedge
from siamedge.benchmarks.trax import serve_trax
from siamedge.cli.main import cli
from siamedge.cli.parameter_names import translate_parameter_names
from siamedge.pipeline.demo import run_demo

API_NAMES = {
    "build": "build_engines",
    "compile": "compile_bundle",
    "export": "export_bundle",
    "package": "package_bundle",
}


def list_options(command_name):
    return [param for param in cli.commands[command_name].params if isinstance(param, click.Option)]


@pytest.mark.parametrize("command_name", cli.commands)
def test_every_option_has_help_text(command_name):
    assert [option.name for option in list_options(command_name) if (option.help or "[").startswith("[")] == []


def test_help_imports_no_heavy_package():
    script = """
import sys
from siamedge.cli.main import cli
for arguments in ([], *([name] for name in cli.commands)):
    cli.main([*arguments, "--help"], standalone_mode=False)
assert not {"cv2", "av", "torch", "onnx", "openvino", "onnxruntime", "tensorrt", "joblib"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("command_name", sorted(cli.commands.keys() - {"doctor", "info"}))
def test_option_defaults_equal_api_defaults(command_name):
    function = {"demo": run_demo, "trax": serve_trax}.get(command_name)
    function = function or getattr(siamedge, API_NAMES.get(command_name, command_name))
    parameters = dict(inspect.signature(function).parameters)
    if "options" in parameters:
        parameters |= inspect.signature(siamedge.RunOptions).parameters
    expected = {name: item.default for name, item in parameters.items() if item.default is not item.empty}
    arguments = cli.commands[command_name].make_context(command_name, [], resilient_parsing=True).params
    names = ({option.name for option in list_options(command_name)} - {"settings"}) & expected.keys()  # {} equals None.
    assert names
    assert {name: str(arguments[name]) for name in names} == {name: str(expected[name]) for name in names}


@pytest.mark.parametrize(
    ("command_name", "message", "expected"),
    [
        ("verify", "max_drop is 2.0. Lower max_drop.", "--max-drop is 2.0. Lower --max-drop."),
        ("verify", "max_drop=2.0 is invalid", "--max-drop=2.0 is invalid"),
        ("track", "threads is 0. Use fewer threads.", "--threads is 0. Use fewer threads."),
        ("track", "Give `boxes`, or show=True.", "Give --box, or --show."),
        ("track", "`recover=True` conflicts with confidence=False.", "--recover conflicts with --no-confidence."),
        ("track", "The video has no `max_drop`.", None),
        ("track", "/data/give_up, give_up/a, give_up.mp4, give_up2, --video=x and 'a give_up b'", None),
    ],
)
def test_parameter_names_are_translated(command_name, message, expected):
    assert translate_parameter_names(message, list_options(command_name)) == (expected or message)


def test_error_names_the_option(toy):
    result = CliRunner().invoke(cli.commands["bench"], [str(toy), "--stock"])
    assert str(result.exception) == "--stock needs --checkpoint."


def test_error_keeps_a_path_that_is_named_like_a_parameter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(cli.commands["build"], ["cache_dir"])
    assert "cache_dir" in str(result.exception)
    assert "--cache-dir" not in str(result.exception)
