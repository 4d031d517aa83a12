"""The spec keys that say how to call a custom module, and their interpreter."""

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationInfo, field_validator
from torch import nn

from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import InputError

Alternatives = str | tuple[str, ...]
TEMPLATE_ARGUMENTS = ("template", "online_template", "center_mask")
SEARCH_ARGUMENTS = (*TEMPLATE_ARGUMENTS, "search", "features")
# The calls of a spec that gives none: pysot's, DaSiamRPN's, and one method for both crops.
DEFAULT_CALLS = (
    ("template(template)", "track(search)"),
    ("temple(template)", "forward(search)"),
    ("", "forward(template, search)"),
)


class CallSpec(FrozenModel):
    """How to call a custom module. These keys have no effect on ONNX files.

    A call is written as in Python, such as `forward_head(forward_backbone([search, template]))[0]`. Its arguments are
    `SEARCH_ARGUMENTS`, literals, lists and other calls. Each key also takes a list of alternatives, of which the first
    that fits the module's methods is used. An empty string is no call.
    """

    template_call: Alternatives = ""
    """The call that runs once for each template, such as `forward_backbone(template)`. Its result is `features`."""
    search_call: Alternatives = ""
    """The call that runs on each frame and returns the outputs, such as `forward_tracking(features, search)`."""
    after_load: Alternatives = ""
    """A method to call after the weights are loaded, on the module and each submodule that has it."""

    @field_validator("template_call", "search_call")
    @classmethod
    def _check_calls(cls, value: Alternatives, info: ValidationInfo) -> Alternatives:
        arguments = SEARCH_ARGUMENTS if info.field_name == "search_call" else TEMPLATE_ARGUMENTS
        for text in list_alternatives(value):
            if info.field_name == "template_call" and "search" in Call.parse(text).argument_names:
                raise ValueError(f"{text} reads 'search', but the template graph has no search crop")
            if unknown_names := Call.parse(text).argument_names.difference(arguments):
                raise ValueError(f"'{min(unknown_names)}' in {text} is not one of {', '.join(arguments)}")
        return value

    @field_validator("after_load")
    @classmethod
    def _check_method_names(cls, value: Alternatives) -> Alternatives:
        if not all(_is_tracker_method(name) for name in list_alternatives(value) if name):
            raise ValueError("must be the name of a public method of the model, without parentheses")
        return value

    def select_calls(self, module: nn.Module) -> tuple["Call", "Call"]:
        """Return the template call and the search call that fit the signatures of `module`'s methods.

        Raises:
            InputError: If no alternative fits.
        """
        candidates = [
            (template_text, search_text)
            for template_text in list_alternatives(self.template_call)
            for search_text in list_alternatives(self.search_call or "track(search)")
        ]
        has_calls, problems = self.template_call or self.search_call, []
        for texts in candidates if has_calls else DEFAULT_CALLS:
            template_call, search_call = map(Call.parse, texts)
            if "features" in search_call.argument_names and not template_call.text:
                raise InputError("search_call reads 'features', so the spec needs a template_call that returns them.")
            if not (problem := template_call.find_mismatch(module) or search_call.find_mismatch(module)):
                return template_call, search_call
            problems.append(problem)
        is_specific = has_calls or hasattr(module, "template")
        summary = problems[0] if is_specific else "it needs template(z) and track(x), or forward(z, x)"
        raise InputError(
            f"{type(module).__name__} does not fit the spec: {summary}. "
            "Set template_call and search_call to the calls that its own tracker makes."
        )


def list_alternatives(value: Alternatives) -> tuple[str, ...]:
    """Return the alternatives in the value of a `CallSpec` key. There is at least one."""
    return (value,) if isinstance(value, str) else value or ("",)


@dataclass(frozen=True)
class Call:
    """A parsed call. It is interpreted, never compiled, and reaches only the public methods that the model defines."""

    text: str
    expression: ast.expr
    argument_names: frozenset[str]

    @classmethod
    def parse(cls, text: str) -> "Call":
        """Parse `text`. The empty string gives a call that returns None.

        Raises:
            ValueError: If `text` is not a call of the documented form.
        """
        try:
            expression = ast.parse(text.strip() or "None", mode="eval").body
        except SyntaxError as error:
            raise ValueError(f"{text} is not a Python expression") from error
        if text and not any(isinstance(node, ast.Call) for node in ast.walk(expression)):
            raise ValueError(f"{text} needs its arguments, as in forward(template, search)")
        return cls(text, expression, frozenset(_list_argument_names(expression)))

    def find_mismatch(self, module: nn.Module) -> str | None:
        """Return why `module` cannot take this call, or None if its methods exist and accept the arguments."""
        for node in (node for node in ast.walk(self.expression) if isinstance(node, ast.Call)):
            name = ast.unparse(node.func)
            if (method := _find_method(module, name)) is None:
                return f"it has no method {name}"
            try:
                signature = inspect.signature(method.forward if isinstance(method, nn.Module) else method)
            except ValueError:  # TorchScript's methods have none.
                continue
            has_starred = any(isinstance(argument, ast.Starred) for argument in node.args)
            try:
                bind = signature.bind_partial if has_starred else signature.bind
                bind(*node.args, **{str(keyword.arg): None for keyword in node.keywords})
            except TypeError as error:
                return f"{ast.unparse(node)} does not match {name}({', '.join(signature.parameters)}): {error}"
        return None

    def evaluate(self, module: nn.Module, arguments: Mapping[str, Any]) -> Any:
        """Make the call on `module` with the values `arguments` for `argument_names`, and return its result."""

        def evaluate_all(nodes: list[ast.expr]) -> list[Any]:
            return [
                item
                for node in nodes
                for item in (evaluate_node(node.value) if isinstance(node, ast.Starred) else [evaluate_node(node)])
            ]

        def evaluate_node(node: ast.expr) -> Any:
            match node:
                case ast.Name():
                    return arguments[node.id]
                case ast.List():
                    return evaluate_all(node.elts)
                case ast.Tuple():
                    return tuple(evaluate_all(node.elts))
                case ast.Subscript():
                    return evaluate_node(node.value)[evaluate_node(node.slice)]
                case ast.Call():
                    method = _find_method(module, ast.unparse(node.func))
                    assert method is not None
                    keywords = {str(keyword.arg): evaluate_node(keyword.value) for keyword in node.keywords}
                    return method(*evaluate_all(node.args), **keywords)
            return ast.literal_eval(node)

        return evaluate_node(self.expression)


def _list_argument_names(node: ast.expr) -> Iterator[str]:
    """Yield the names that `node` reads, and raise ValueError for syntax that `Call.evaluate` does not interpret."""
    children: list[ast.expr] = []
    match node:
        case ast.Name():
            yield node.id
        case ast.List() | ast.Tuple():
            children = node.elts
        case ast.Starred():
            children = [node.value]
        case ast.Subscript():
            children = [node.value, node.slice]
        case ast.Call() if all(keyword.arg for keyword in node.keywords):
            if not all(map(_is_tracker_method, ast.unparse(node.func).split("."))):
                raise ValueError(f"{ast.unparse(node.func)} is not a public method of the model or of a submodule")
            children = [*node.args, *(keyword.value for keyword in node.keywords)]
        case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
            pass
        case _:
            raise ValueError(f"{ast.unparse(node)} is not a call, a list, an index, a literal or an argument's name")
    for child in children:
        yield from _list_argument_names(child)


def _is_tracker_method(name: str) -> bool:
    return name.isidentifier() and not name.startswith("_") and (name == "forward" or not hasattr(nn.Module, name))


def _find_method(module: nn.Module, path: str) -> Callable[..., Any] | None:
    """Return the method or submodule at the dotted `path`. `forward` gives its module, so that hooks run."""
    owner_path, _, name = path.rpartition(".")
    try:
        owner = module.get_submodule(owner_path)
    except AttributeError:
        return None
    if name == "forward":
        return None if getattr(owner.forward, "__func__", None) is nn.Module.forward else owner
    method = getattr(owner, name, None)
    return method if callable(method) else None
