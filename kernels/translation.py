"""A module of plain Python as CUDA C, so that a kernel's logic is written once.

It takes NamedTuples, and annotated functions of assignments, `if` and `return`. Every `float` is
32 bits wide, since a double is slow on a GPU. Anything else is refused by name.
"""

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType

TYPES = {"int": "unsigned", "Number": "float"}  # any other annotation has the same name in C
FUNCTIONS = {"abs": "fabsf"}
OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Eq: "==",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
}
INDENT = "    "


def translated(module: ModuleType) -> str:
    """The names that the module imports must already be declared, or be numbers."""
    definitions = []
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.ClassDef):
            definitions.append(_struct(node))
        elif isinstance(node, ast.FunctionDef):
            definitions.append(_Function(node, vars(module)).text())
    return "\n\n".join(definitions) + "\n"


def _unsupported(node: ast.AST) -> NotImplementedError:
    return NotImplementedError(f"`{ast.unparse(node)}` has no translation to CUDA C.")


def _type(annotation: ast.expr | None) -> str:
    assert isinstance(annotation, ast.Name), "every value needs a plain type"
    return TYPES.get(annotation.id, annotation.id)


def _struct(node: ast.ClassDef) -> str:
    fields = [
        f"{INDENT}{_type(field.annotation)} {ast.unparse(field.target)};"
        for field in node.body
        if isinstance(field, ast.AnnAssign)
    ]
    return "\n".join([f"struct {node.name} {{", *fields, "};"])


class _Function:
    def __init__(self, node: ast.FunctionDef, module_names: Mapping[str, object]) -> None:
        self._node = node
        self._module_names = module_names

    def text(self) -> str:
        node = self._node
        arguments = node.args.args
        parameters = ", ".join(f"const {_type(a.annotation)}& {a.arg}" for a in arguments)
        head = f"__device__ __forceinline__ {_type(node.returns)} {node.name}({parameters}) {{"
        return "\n".join([head, *self._block(node.body, set()), "}"])

    def _block(self, statements: Sequence[ast.stmt], outer_names: set[str]) -> Iterator[str]:
        declared = set(outer_names)
        for statement in statements:
            for line in self._statement(statement, declared):
                yield INDENT + line

    def _statement(self, node: ast.stmt, declared: set[str]) -> Iterator[str]:
        match node:
            case ast.Expr(ast.Constant(str())):
                pass  # a docstring
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                declaration = "" if name in declared else "auto "
                declared.add(name)
                yield f"{declaration}{name} = {self._expression(value)};"
            case ast.Return(value) if value is not None:
                yield f"return {self._expression(value)};"
            case ast.If(condition, body, []):
                yield f"if {self._expression(condition)} {{"
                yield from self._block(body, declared)
                yield "}"
            case _:
                raise _unsupported(node)

    def _expression(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int() | float() as number):
                return _literal(number)
            case ast.Name(name):
                constant = self._module_names.get(name)
                return _literal(constant) if isinstance(constant, int | float) else name
            case ast.Attribute(value, field):
                return f"{self._expression(value)}.{field}"
            case ast.UnaryOp(ast.USub(), operand):
                return f"(-{self._expression(operand)})"
            case ast.BinOp(left, ast.Div(), right):
                return f"({self._expression(left)} * reciprocal({self._expression(right)}))"
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]) if (
                type(kind) in OPERATORS
            ):
                sign = OPERATORS[type(kind)]
                return f"({self._expression(left)} {sign} {self._expression(right)})"
            case ast.Call(ast.Name(name), arguments, []):
                listed = ", ".join(map(self._expression, arguments))
                if inspect.isclass(self._module_names.get(name)):
                    return f"{name}{{{listed}}}"
                return f"{FUNCTIONS.get(name, name)}({listed})"
        raise _unsupported(node)


def _literal(number: float) -> str:
    return f"{number!r}f" if isinstance(number, float) else str(number)
