"""Strips human-readable text from a syntax tree: docstrings, and the messages of errors, logs and prints."""

import ast
from collections import Counter
from collections.abc import Iterator

_LOG_LEVELS = {"debug", "info", "warning", "error", "exception", "critical"}
_PURE_FUNCTIONS = {"format", "item", "join", "len", "max", "mean", "min", "repr", "round", "sorted", "str", "sum"}
"""Functions without side effects. Adding or removing a call to one inside a message does not change the hash."""


def strip_messages(tree: ast.Module) -> set[str]:
    """Remove docstrings and messages from `tree` in place, and return the names that the messages referenced."""
    nodes = list(ast.walk(tree))
    assignments = [node for node in nodes if isinstance(node, ast.Assign) and is_string_expression(node.value)]
    string_names = {target.id for node in assignments for target in node.targets if isinstance(target, ast.Name)}
    # Code that reads docstrings may use them as prompts.
    reads_docstrings = any(getattr(node, "id", getattr(node, "attr", "")) in ("__doc__", "getdoc") for node in nodes)
    stripper = _MessageStripper(string_names, keep_docstrings=reads_docstrings and not _defines_metadata_method(nodes))
    stripper.visit(tree)
    # A message may be built in local variables first. Module and class variables stay, since other code can read them.
    load_counts = Counter(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    nonlocal_statements = {
        statement for node in nodes if isinstance(node, ast.Module | ast.ClassDef) for statement in node.body
    }
    for node in assignments:
        target_names = [getattr(target, "id", "") for target in node.targets]
        if node not in nonlocal_statements and all(
            0 < stripper.removed_name_counts[name] == load_counts[name] for name in target_names
        ):
            node.value = ast.Tuple(list(_iter_side_effects(node.value)), ast.Load())
    return set(stripper.removed_name_counts)


def is_string_expression(node: ast.AST | None) -> bool:
    """Return whether `node` is a string literal or f-string, or is built from one by an operator, format or join."""
    match node:
        case ast.Constant(value=str()) | ast.JoinedStr():
            return True
        case ast.BinOp(left=left, right=right) | ast.IfExp(body=left, orelse=right):
            return is_string_expression(left) or is_string_expression(right)
        case ast.Call(func=ast.Attribute(value=receiver, attr="format" | "join")):
            return is_string_expression(receiver)
    return False


class _MessageStripper(ast.NodeTransformer):
    def __init__(self, string_names: set[str], keep_docstrings: bool) -> None:
        """`string_names` are the variables to which the module assigns a string expression."""
        self.string_names, self.keep_docstrings = string_names, keep_docstrings
        self.removed_name_counts: Counter[str] = Counter()

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.Expr]:
        """Return `pass` for a docstring, and only the side effects of the arguments for a print or log call."""
        if isinstance(node.value, ast.Constant) and not self.keep_docstrings:
            return ast.Pass()
        if isinstance(call := node.value, ast.Call) and _is_message_call(call):
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            return [
                ast.Expr(effect) for argument in arguments for effect in self._remove_message(argument)
            ] or ast.Pass()
        return self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        """Return `node` without the exception's positional string arguments."""
        if isinstance(error := node.exc, ast.Call):
            messages = [
                argument
                for argument in error.args
                if is_string_expression(argument) or getattr(argument, "id", None) in self.string_names
            ]
            error.args = [argument for argument in error.args if argument not in messages]
            for message in messages:
                self._remove_message(message)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        """Return `node` without its message."""
        if node.msg:
            self._remove_message(node.msg)
        return ast.Assert(node.test)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Return `node`, without `description` and `title` if it calls pydantic's `Field`."""
        if _get_unqualified_name(node.func) == "Field":
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in ("description", "title")]
        return self.generic_visit(node)

    def _remove_message(self, message: ast.expr) -> list[ast.expr]:
        """Return the subexpressions of `message` with side effects, and count the names in the rest as removed."""
        effects = list(_iter_side_effects(message))
        self.removed_name_counts += _count_names(message) - sum(map(_count_names, effects), Counter())
        return effects


def _is_message_call(call: ast.Call) -> bool:
    """Return whether `call` prints to the terminal, logs or warns."""
    if any(
        keyword.arg == "file" and _get_unqualified_name(keyword.value) not in ("stderr", "stdout")
        for keyword in call.keywords
    ):
        return False
    receiver, name = _get_unqualified_name(getattr(call.func, "value", None)), _get_unqualified_name(call.func)
    message_functions = (
        ("", "print"),
        ("console", "print"),
        ("warnings", "warn"),
        ("context", "progress"),
        ("tqdm", "write"),
    )
    return (receiver, name) in message_functions or (name in _LOG_LEVELS and "log" in receiver.lower())


def _iter_side_effects(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the subexpressions of `node` that may have side effects, such as the argument of `print(train_step())`."""
    if isinstance(node, ast.NamedExpr) or (
        isinstance(node, ast.Call) and _get_unqualified_name(node.func) not in _PURE_FUNCTIONS
    ):
        yield node
    elif effects := [effect for child in ast.iter_child_nodes(node) for effect in _iter_side_effects(child)]:
        # A loop or a condition is yielded whole, since it determines how often the side effects occur.
        yield from [node] if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.IfExp | ast.BoolOp) else effects


def _count_names(tree: ast.AST) -> Counter[str]:
    return Counter(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))


def _get_unqualified_name(node: ast.AST | None) -> str:
    """Return the last identifier of a name or attribute `node`, "" for None, and "?" for any other node."""
    return getattr(node, "id", getattr(node, "attr", "" if node is None else "?"))


def _defines_metadata_method(nodes: list[ast.AST]) -> bool:
    """Return whether `nodes` define the method that builds `ModelMetadata`. It reads a docstring only for reports."""
    return any(isinstance(node, ast.FunctionDef) and node.name == "build_metadata" for node in nodes)
