"""Turns PTX into C, so that the stand-in for NVIDIA's driver runs the very code that would ship.

Each thread is a call that returns at a barrier, and is called again once all have reached it.
An instruction that is not known here fails only if it is reached. Run as a program, this reads PTX
and writes C.
"""

import re
import sys

_PRELUDE = """
#include <math.h>
#include <stdint.h>
#include <string.h>
typedef uint8_t u8, b8; typedef uint16_t u16, b16; typedef uint32_t u32, b32;
typedef uint64_t u64, b64; typedef int8_t s8; typedef int16_t s16; typedef int32_t s32;
typedef int64_t s64; typedef _Float16 f16; typedef float f32; typedef double f64; typedef u8 pred;
typedef union { u8 u8, b8, pred; u16 u16, b16; u32 u32, b32; u64 u64, b64;
                s8 s8; s16 s16; s32 s32; s64 s64; f16 f16; f32 f32; f64 f64; } Register;
enum { ENDED = -1, FAULT = -2 };
typedef int (*Owns)(u64 address, u64 size);
"""
_ENTRY = """
struct {name}_thread {{ int resume; {registers} }};
static int {name}_step(struct {name}_thread *t, u64 *params, u32 *tid, u32 *ctaid, Owns owns) {{
    switch (t->resume) {{ case 0:; {body} }}
    return ENDED;
}}
const int {name}_counts[] = {{{most_threads}, {parameters}}};
int {name}(u64 *params, u32 *grid, u32 *block, Owns owns) {{
    static struct {name}_thread threads[1024];
    u32 count = block[0] * block[1] * block[2];
    for (u32 b = 0; b < grid[0] * grid[1] * grid[2]; b++) {{
        u32 ctaid[] = {{b % grid[0], b / grid[0] % grid[1], b / grid[0] / grid[1]}};
        for (u32 n = 0; n < count; n++) threads[n].resume = 0;
        while (threads[0].resume != ENDED)
            for (u32 n = 0; n < count; n++) {{
                u32 tid[] = {{n % block[0], n / block[0] % block[1], n / block[0] / block[1]}};
                threads[n].resume = {name}_step(threads + n, params, tid, ctaid, owns);
                if (threads[n].resume == FAULT || threads[n].resume != threads[0].resume) return 1;
            }}
    }}
    return 0;
}}
"""
_ARRAY = re.compile(r"\.(shared|local|global|const) \.align (\d+) \.b8\s+(\S+?)(\[\d+\].*?);", re.S)
_ENTRY_TEXT = re.compile(r"\.entry (\w+)\((.*?)\)\s*\.maxntid (\d+).*?\{(.*?)^\}", re.S | re.M)
_FORMULAS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "rem": "{} % {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "neg": "-{}",
    "mov": "{}",
    "mad": "{} * {} + {}",
    "fma": "fma({}, {}, {})",
    "rcp": "1 / {}",
    "sqrt": "sqrt({})",
    "rsqrt": "1 / sqrt({})",
    "ex2": "exp2({})",
    "lg2": "log2({})",
    "cvta": "{}",
    "min": "{1} < {0} || {0} != {0} ? {1} : {0}",
    "max": "{1} > {0} || {0} != {0} ? {1} : {0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "copysign": "copysign({1}, {0})",
}
_COMPARISONS = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ROUNDINGS = {"rmi": "floor", "rpi": "ceil", "rzi": "trunc", "rni": "rint"}


def translate(ptx):
    ptx = re.sub(r"//.*", "", ptx).replace("$", "_")
    ptx = re.sub(r"(\.shared \.align \d+) \.[fu]\d+ (\w+);", r"\1 .b8 \2[8];", ptx)
    # LLVM takes half of a register with a statement that has a scope of its own.
    ptx = re.sub(r"\{ \.reg \.b\d+ tmp; (.*;) \}", r"\1", ptx)
    parts = [_PRELUDE]
    for space, alignment, name, rest in _ARRAY.findall(ptx):
        if space != "local":
            parts.append(f"static _Alignas({alignment}) u8 {name}{rest};")
    entries = _ENTRY_TEXT.findall(ptx)
    if not entries:
        sys.exit("ptxas fatal: no entry")
    for name, parameters, most_threads, text in entries:
        registers = [f"Register {each};" for each in set(re.findall(r"%(\w+)\b(?![.<])", text))]
        body = []
        for space, alignment, array, rest in _ARRAY.findall(text):
            if space == "local":
                registers.append(f"_Alignas({alignment}) u8 {array}{rest};")
                text = re.sub(rf"(?<=, ){array}", f"t->{array}", text)
        for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
            if line.endswith(":"):
                body.append(f"{line};")
            elif line not in ("", "{", "}") and line[0] != ".":
                body.append(_statement(line.rstrip(";"), number))
        fields = {"registers": " ".join(registers), "body": "\n".join(body)}
        counts = {"most_threads": most_threads, "parameters": parameters.count(".param")}
        parts.append(_ENTRY.format(name=name, **counts, **fields))
    return "\n".join(parts)


def _statement(line, number):
    negated, guard, op, rest = re.match(r"(?:@(!?)%(\w+)\s+)?(\S+)\s*(.*)", line).groups()
    operands = re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest)
    code = _instruction(*op.split("."), operands=operands, number=number) or "return FAULT;"
    return f"if ({negated}t->{guard}.pred) {{ {code} }}" if guard else f"{{ {code} }}"


def _get(operand, kind):
    if special := re.fullmatch(r"%(tid|ctaid)\.([xyz])", operand):
        return f"{special[1]}[{'xyz'.index(special[2])}]"
    if operand.startswith("%"):
        return f"t->{operand[1:]}.{kind}"
    if operand[:2] in ("0f", "0d"):
        return f"((Register){{.u64 = 0x{operand[2:]}}}).{kind}"
    return f"(({kind}){operand}{'ULL' * operand.isdigit()})"


def _put(operand, kind, value):
    wide = {"s": "s64", "u": "u64", "b": "u64"}.get(kind[0], kind)
    return f"t->{operand[1:]}.{wide} = ({kind})({value});"


def _instruction(verb, *parts, operands, number):
    kind = parts[-1] if parts else ""
    if "x2" in kind or "cc" in parts or verb in ("madc", "call"):
        return None
    match verb:
        case "ret":
            return "return ENDED;"
        case "bra":
            return f"goto {operands[0]};"
        case "bar":
            return f"return {number}; case {number}:;"
        case "ld" | "st":
            return _access(verb, parts, *(operands if verb == "ld" else operands[::-1]))
        case "mov" if "{" in "".join(operands):
            return _regroup(kind, *operands)
        case "cvt":
            value = _get(operands[1], kind)
            value = f"{_ROUNDINGS.get(parts[0], '')}({value})"
            value = f"fmin(fmax({value}, 0), 1)" if "sat" in parts else value
            return _put(operands[0], parts[-2], value)
    target, *values = operands[0], *(_get(each, kind) for each in operands[1:])
    formula = _formula(verb, parts, values, operands)
    if formula and "wide" in parts:
        return _put(target, f"{kind[0]}{2 * int(kind[1:])}", formula)
    return formula and _put(target, "pred" if verb == "setp" else kind, formula)


def _formula(verb, parts, values, operands):
    kind, (a, b, c) = parts[-1], [*values, "", ""][:3]
    bits, whole = kind[1:], "__int128" if kind[0] == "s" else "unsigned __int128"
    match verb, parts[0]:
        case "setp", "nan" | "num":
            return f"{'!' * (parts[0] == 'num')}isunordered({a}, {b})"
        case "setp", test:
            plain = f"{a} < {b} || {a} > {b}" if test[:2] == "ne" else None
            plain = plain or f"{a} {_COMPARISONS[test[:2]]} {b}"
            return f"{plain} || isunordered({a}, {b})" if test[2:] == "u" else plain
        case "selp", _:
            return f"{_get(operands[3], 'pred')} ? {a} : {b}"
        case "not", _:
            return f"!{a}" if kind == "pred" else f"~{a}"
        case "shl" | "shr", _:
            shift = _get(operands[2], "u32")
            return f"({whole}){a} {'<<' if verb == 'shl' else '>>'} ({shift} > 64 ? 64 : {shift})"
        case "bfe", _:
            return f"({kind})((u{bits}){a} << ({bits} - {b} - {c})) >> ({bits} - {c})"
        case "mul", "hi":
            return f"({whole}){a} * {b} >> {bits}"
        case "mul", "wide":
            return f"({whole}){a} * {b}"
        case "mad", "wide":
            return f"({whole}){a} * {b} + {_get(operands[3], f'{kind[0]}{2 * int(bits)}')}"
        case "add" | "mul" | "fma", "rm" | "rz":
            exact = _FORMULAS[verb].format(*(f"(f64){each}" for each in values))
            above = "near > exact" if parts[0] == "rm" else "fabs(near) > fabs(exact)"
            lower = f"nextafterf(near, {'-INFINITY' if parts[0] == 'rm' else 0})"
            return f"({{ f64 exact = {exact}; f32 near = exact; {above} ? {lower} : near; }})"
    return _FORMULAS[verb].format(*values) if verb in _FORMULAS else None


def _regroup(kind, target, source):
    """Registers side by side as one, or the other way round."""
    members = re.findall(r"[%\w]+", target if "{" in target else source)
    bits = int(kind[1:]) // len(members)
    if "{" in source:
        shifted = (f"(u64){_get(each, f'b{bits}')} << {n * bits}" for n, each in enumerate(members))
        return _put(target, kind, " | ".join(shifted))
    parts = ((each, f"whole >> {n * bits}") for n, each in enumerate(members) if each[0] == "%")
    return f"u64 whole = {_get(source, kind)};" + "".join(_put(r, f"b{bits}", v) for r, v in parts)


def _access(verb, parts, data, address):
    kind, registers = parts[-1], re.findall(r"[%\w-]+", data)
    base, _, offset = address[1:-1].partition("+")
    if "param" in parts:
        return _put(data, kind, f"*({kind} *)&params[{base.rpartition('_')[2]}]")
    size = f"{len(registers)} * sizeof({kind})"
    owned = f"owns(at, {size})" if "global" in parts else "1"
    code = f"u64 at = {_get(base, 'u64')} + {offset or 0};"
    code += f"if (at % ({size}) || !{owned}) return FAULT;"
    for index, each in enumerate(registers):
        place = f"((volatile {kind} *)at)[{index}]"
        if verb == "st":
            code += f"{place} = {_get(each, kind)};"
        elif each != "_":
            code += _put(each, kind, place)
    return code


if __name__ == "__main__":
    print(translate(sys.stdin.read()))
