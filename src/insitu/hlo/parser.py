"""HLO text to a module: the short form that JAX prints and the long form that XLA dumps."""

from __future__ import annotations

import re
from typing import Any, cast

from insitu.hlo import spellings
from insitu.hlo.attributes import Attributes
from insitu.hlo.frames import Frames
from insitu.hlo.growth import Growth
from insitu.hlo.ir import Computation, Document, Instruction, Lines, Module, Origin
from insitu.hlo.literals import COMMENT, parse_literal
from insitu.hlo.ops import LEFT_OUT, OPS, TAKE_DECLARED_SHAPE, Kind
from insitu.hlo.scanner import CLOSE, COMMA, END, OPEN, STRING, Scanner, token
from insitu.hlo.shape import Shape, tuple_shape
from insitu.hlo.verifier import result_shape

_NAME = r"%?([\w.\-]++)"
_HEADER = token(r"HloModule\s+" + _NAME)
_COMPUTATION = token(r"(ENTRY\s+)?" + _NAME)
_DEFINITION = token(r"(ROOT\s+)?" + _NAME + r"\s*=")
_OPCODE = token(r"([a-z][\w\-]*)\s*\(")
_BARE_OPERANDS = re.compile(r"([\w.\-%, ]*)\)")
_OPERAND = token(_NAME + r"(?!\[)((?:#\d{1,9})*)")
_OPEN_BODY, _CLOSE_BODY, _ARROW = token(r"\{"), token(r"\}"), token("->")
_UNNESTED = re.compile(r"[^()]*+\)")
# An instruction on one line as XLA prints it: shape, opcode, operands, attributes and metadata.
_LINE = re.compile(
    r" (\([^()\n]*+\)|[^\s(]++) ([a-z][\w\-]*+)\(([^()\n]{0,4096}+)\)"
    rf'((?:[^"\r\n,]++|{STRING}|,(?! metadata=))*+)'
    rf'(?:, metadata=(\{{(?:[^{{}}"\n]++|{STRING})*+\}}))?(?=\r?\n\s*+[\w%}}])'
)
_TAKE_TEXT = ("constant", "parameter")
_UNSTATED = tuple_shape([])


def parse(text: str, name: str = "<hlo>") -> Module:
    """Parse a module. Shapes are taken as written; `verify` checks them."""
    return _Parser(Document(name, text.removeprefix("\ufeff"))).module()


def _operands_settle_shape(opcode: str) -> bool:
    if opcode in ("tuple", "get-tuple-element"):
        return True
    kind = OPS[opcode].kind
    return kind not in (Kind.STRUCTURE, Kind.WHOLE) and opcode not in TAKE_DECLARED_SHAPE


class _Parser(Scanner):
    def __init__(self, document: Document) -> None:
        super().__init__(document)
        self.computations: dict[str, Computation] = {}
        self.scope: dict[str, Instruction] = {}
        self.known_shapes: dict[str, Shape] = {}
        self.known_attributes: dict[tuple[str, ...], Attributes] = {}
        self.known_lines: dict[str | None, Lines] = {}
        self.header = self.accept(_HEADER)
        self.options = {key: value for key, value, _ in self.raw_attributes()}
        self.frames, self.growth = Frames(self), Growth(self.text)

    def module(self) -> Module:
        header, attrs, entry = self.header, self.options, None
        while True:
            head = self.expect(_COMPUTATION, "a computation")
            if head[2] in self.computations or (head[1] and entry):
                self.fail(f"a second {'ENTRY' if head[1] else '%' + head[2]}", head.start())
            last = self.computations[head[2]] = self.computation(head[2])
            self.growth.check_computation(last)
            entry = last if head[1] else entry
            if self.accept(END):
                break
        try:
            aliases = spellings.parse_aliasing(attrs.pop("input_output_alias", "{}"))
        except ValueError as error:
            self.fail(f"bad input_output_alias: {error}", 0)
        attrs.pop("entry_computation_layout", None)  # The entry itself says the same.
        return Module(header[1] if header else "module", entry or last, dict(aliases), attrs)

    def computation(self, name: str) -> Computation:
        start = self.at
        if self.accept(OPEN):  # The signature repeats what the instructions say.
            self.skip_to_closing_bracket()
            self.expect(_ARROW, "->")
            self.shape()
        self.raw_attributes()
        self.expect(_OPEN_BODY, f"{{ to open computation %{name}")
        self.scope, root = {}, None
        while not self.accept(_CLOSE_BODY):
            head = self.expect(_DEFINITION, "an instruction or }")
            if head[2] in self.scope or (head[1] and root):
                self.fail(f"a second {'ROOT' if head[1] and root else '%' + head[2]}", head.start())
            inst = self.scope[head[2]] = self.instruction(head[2], head.start(2))
            root = inst if head[1] else root
        self.raw_attributes()
        instructions = list(self.scope.values())
        if not instructions:
            self.fail(f"computation %{name} is empty", start)
        parameters = [inst for inst in instructions if inst.opcode == "parameter"]
        parameters.sort(key=lambda inst: inst.attrs["number"])
        return Computation(name, parameters, instructions, root or instructions[-1])

    def instruction(self, name: str, offset: int) -> Instruction:
        """Most lines repeat a shape and attributes from earlier ones, which are not read again."""
        line = _LINE.match(self.text, self.at)
        if not line:
            return self.read_instruction(name, offset)
        shape, opcode, inside, rest, metadata = line.groups()
        key = (opcode, rest, shape, inside) if opcode in _TAKE_TEXT else (opcode, rest)
        attrs = self.known_attributes.get(key)
        if attrs is not None and shape in self.known_shapes:
            operands = [] if opcode in _TAKE_TEXT else self.plain_operands(inside)
            if operands is not None:
                self.at, origin = line.end(), Origin(self.document, offset, self.lines(metadata))
                return Instruction(
                    opcode, self.known_shapes[shape], operands, attrs.copy(), name, origin
                )
        inst = self.read_instruction(name, offset)
        if self.at == line.end() and not inst.control_predecessors and "metadata" not in rest:
            self.known_shapes[shape], self.known_attributes[key] = inst.shape, inst.attrs
        return inst

    def plain_operands(self, text: str) -> list[Instruction] | None:
        names = (COMMENT.sub("", text) if "/" in text else text).replace("%", "")
        try:
            return [self.scope[name] for name in names.split(", ")] if names else []
        except KeyError:
            return None

    def lines(self, metadata: str | None) -> Lines:
        if metadata not in self.known_lines:
            self.known_lines[metadata] = self.frames.lines(metadata or "")
        return self.known_lines[metadata]

    def read_instruction(self, name: str, offset: int) -> Instruction:
        is_inferred = _OPCODE.match(self.text, self.at)
        shape = _UNSTATED if is_inferred else self.shape()
        head = self.expect(_OPCODE, "an opcode and (")
        opcode = head[1]
        if opcode in LEFT_OUT:
            self.fail(f"%{name} ({opcode}): {LEFT_OUT[opcode]} are not supported", head.start())
        if opcode not in OPS:
            self.fail(f"%{name}: unknown opcode {opcode!r}", head.start())
        if is_inferred and not _operands_settle_shape(opcode):
            self.fail(f"%{name}: the shape of a {opcode} must be stated", head.start())
        inst = Instruction(opcode, shape, [], OPS[opcode].defaults.copy(), name)
        if opcode in _TAKE_TEXT:
            end = self.at if self.accept(_UNNESTED) else self.skip_to_closing_bracket()
            text = self.text[head.end() : end - 1]
            try:
                if opcode == "constant":
                    inst.attrs["literal"] = parse_literal(text, shape)
                else:
                    inst.attrs["number"] = int(text)
            except ValueError as error:
                self.fail(f"%{name}: bad {opcode}: {error}", head.end())
        else:
            inst.operands = self.operands()
        lines = Lines()
        for key, text, at in self.raw_attributes():
            if key == "metadata":
                lines = self.lines(text)
            elif key == "control-predecessors":
                inst.control_predecessors = self.look_up_all(self.scope, text, at)
            elif key not in ("literal", "number"):
                inst.attrs |= cast(Attributes, {key: self.attribute(key, text, at)})
        inst.origin = Origin(self.document, offset, lines)
        if is_inferred:
            inst.shape = result_shape(inst)
            self.growth.check_shape(inst)
        return inst

    def operands(self) -> list[Instruction]:
        if bare := self.accept(_BARE_OPERANDS):
            return list(self.look_up_all(self.scope, bare[1], bare.start()))
        found: list[Instruction] = []
        while not self.accept(CLOSE):
            if found:
                self.expect(COMMA, ", or )")
            stated = None if _OPERAND.match(self.text, self.at) else self.shape()
            name = self.expect(_OPERAND, "an operand")
            (operand,) = self.look_up_all(self.scope, name[1], name.start())
            for index in name[2].split("#")[1:]:
                operand = self.element(operand, int(index), name.start(1))
            found.append(operand)
            if stated and stated != found[-1].shape:
                self.fail(f"%{name[1]} is {found[-1].shape}, not {stated}", name.start())
        return found

    def element(self, whole: Instruction, index: int, at: int) -> Instruction:
        """What `%whole#index` stands for."""
        key = f"{whole.name}#{index}"
        if key not in self.scope:
            if index >= len(whole.shape.elements):
                self.fail(f"%{whole.name} is {whole.shape}, which has no element {index}", at)
            shape, name = whole.shape.elements[index], key.replace("#", ".")
            self.scope[key] = Instruction(
                "get-tuple-element", shape, [whole], {"index": index}, name
            )
            self.scope[key].origin = Origin(self.document, at)
        return self.scope[key]

    def look_up_all(self, known: dict[str, Any], names: str, at: int) -> tuple[Any, ...]:
        names = names.strip("{} ")
        try:
            return tuple([known[n.strip().lstrip("%")] for n in names.split(",")] if names else ())
        except KeyError as missing:
            self.fail(f"%{missing.args[0]} is not defined above this line", at)

    def attribute(self, key: str, text: str, at: int) -> Any:
        if key in spellings.COMPUTATION_LIST_ATTRIBUTES:
            return self.look_up_all(self.computations, text, at)
        if key in spellings.COMPUTATION_ATTRIBUTES:
            found = self.look_up_all(self.computations, text, at)
            return found[0] if len(found) == 1 else self.fail(f"{key} takes one computation", at)
        if key not in spellings.SPELLINGS:
            return text
        try:
            return spellings.SPELLINGS[key].parse(text)
        except ValueError as error:
            self.fail(f"bad {key}: {error}", at)
