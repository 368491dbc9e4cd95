"""A small evaluator of PTX, written from NVIDIA's ISA manual, for kernels of one warpgroup.

It runs the very text that the compiler gives ptxas: the inline instructions, and Mosaic's code
around them. A `cp.async` spoils its destination at once and lands as late as its wait allows. An
`mma` sums as an A100 does.
"""

import itertools
import re

import ml_dtypes
import numpy as np

import numfmt as nf

THREADS = 128
THREAD = np.arange(THREADS)
WARP, LANE = THREAD // 32, THREAD % 32
QUAD, PAIR = LANE // 4, LANE % 4 * 2  # a lane's row and first column in an 8x8 matrix
U = np.uint64
FLOATS = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "rcp": np.reciprocal,
    "popc": np.bitwise_count,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a * b + c,
}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
IGNORED = "bar", "fence", "membar"  # all threads move in step


def run(code, grid, inputs, output):
    """The kernel's one output, whose shape and dtype are those of `output`."""
    arrays = [*map(np.asarray, inputs), np.full(output.shape, 77, output.dtype)]
    memory = Memory(code.shared_bytes)
    addresses, (program, labels) = [*map(memory.placed, arrays)], parsed(code.ptx)
    parameters = [addresses[index] for index in passed_arrays(code.host)]
    for block in itertools.product(*map(range, grid)):
        Block(memory, block[::-1], parameters).run(program, labels)
    return memory.data[addresses[-1] :].view(output.dtype).reshape(output.shape)


def passed_arrays(host):
    """Which array each parameter is: the host loads their addresses from one table."""
    definitions = dict(re.findall(r"(%\w+) = (.*)", host))

    def place(value):
        if value not in definitions:  # the table itself
            return 0
        entry = re.match(r"llvm.getelementptr %\w+\[(\d+)\]", definitions[value])
        return int(entry[1]) if entry else place(re.search(r"%\w+", definitions[value])[0])

    return [place(value) for value in re.findall(r"(%\w+) :", host.rpartition("args(")[2])]


def parsed(text):
    """Instructions as (guard, opcode's parts, operands), and where each label points."""
    text = re.sub(r"//.*|\.(loc|pragma)\s.*", "", text[text.index(".entry") :])
    body = text[text.index("{") : text.rindex("ret;") + 4] + _after_last_return(text)
    program, labels = [], {}
    for statement in body.split(";"):
        head = re.match(r"(?:[\s{}]|\$L\w+:)*", statement)[0]
        labels |= dict.fromkeys(re.findall(r"\$L\w+", head), len(program))
        found = re.match(r"(?:@(\S+)\s+)?([a-z]\S*)\s*(.*)", statement[len(head) :], re.DOTALL)
        if found:
            operands = re.findall(r"\{[^}]*\}|[^,\s]+", found[3])
            program.append((found[1], found[2].split("."), operands))
    return program, labels


def _after_last_return(text):
    rest = text[text.rindex("ret;") + 4 :]
    return rest[: rest.index("$L__func_end")] if "$L__func_end" in rest else ""


class Memory:
    """Shared memory from address 0, and then each array, with gaps that no access may touch."""

    def __init__(self, shared_bytes):
        self.shared_bytes = shared_bytes
        self.data, self.valid = np.zeros(shared_bytes, np.uint8), np.ones(shared_bytes, bool)

    def placed(self, array):
        gap = 2**16 - len(self.data) % 256
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.data = np.concatenate([self.data, np.zeros(gap, np.uint8), content])
        self.valid = np.concatenate([self.valid, np.zeros(gap, bool), np.ones(len(content), bool)])
        return len(self.data) - len(content)

    def span(self, addresses, size):
        indices = addresses.astype(np.int64)[:, None] + np.arange(size)
        assert self.valid[indices].all(), "an access is out of bounds"
        assert not (addresses % U(size)).any(), "an access is not aligned"
        return indices


def width(kind):
    return 1 if kind == "pred" else int(re.search(r"\d+", kind)[0])


def ones(bits):
    return U(2**bits - 1)


def integers(bits, kind):
    """As int64 if the type is signed, and as uint64 otherwise."""
    spare = U(64 - width(kind))
    return (
        (bits << spare).view(np.int64) >> int(spare) if kind[0] == "s" else bits & ones(width(kind))
    )


def floats(bits, kind):
    """float64 `[threads, values in a register]`."""
    dtype = np.dtype(FLOATS[kind.removesuffix("x2")])
    size = dtype.itemsize * (2 if kind.endswith("x2") else 1)
    return bits.astype(f"u{size}")[:, None].view(dtype).astype(float)


def rounded(values, kind):
    narrow = np.ascontiguousarray(values.astype(FLOATS[kind.removesuffix("x2")]))
    return narrow.view(f"u{narrow[0].nbytes}")[:, 0].astype(U)


def is_float(kind):
    return kind.removesuffix("x2") in FLOATS


class Block:
    def __init__(self, memory, index, parameters):
        self.memory, self.parameters = memory, parameters
        memory.data[: memory.shared_bytes] = 0xFF
        special = {"%tid.x": THREAD, "%tid.y": 0, "%tid.z": 0, "%laneid": LANE}
        special |= {f"%ctaid.{axis}": i for axis, i in zip("xyz", index, strict=False)}
        self.registers = {name: np.full(THREADS, each, U) for name, each in special.items()}
        self.copies, self.groups = [], []

    def run(self, program, labels):
        """Threads that branch apart wait for the hindmost."""
        places = np.zeros(THREADS, int)
        with np.errstate(all="ignore"):
            while (place := places.min()) < len(program):
                guard, (name, *parts), operands = program[place]
                self.active = places == place
                places += self.active
                if guard:
                    self.active &= (self.read(guard.lstrip("!")) != 0) != guard.startswith("!")
                if name in ("bra", "ret"):
                    places[self.active] = labels[operands[0]] if operands else len(program)
                elif name not in IGNORED:
                    self.execute(name, parts, operands)

    def read(self, operand):
        if operand in self.registers:
            return self.registers[operand]
        if operand.startswith("%"):  # LLVM leaves unused lanes of a vector undefined
            return np.full(THREADS, 0xDEAD_BEEF, U)
        literal = "0" if "shmem" in operand else operand.replace("0f", "0x", operand[:2] == "0f")
        return np.full(THREADS, int(literal.rstrip("U"), 0) % 2**64, U)

    def write(self, name, value, bits=64):
        value = np.asarray(value).astype(U) & ones(bits)
        self.registers[name] = np.where(self.active, value, self.registers.get(name, U(0)))

    def address(self, operand):
        return sum(map(self.read, operand.strip("[]").split("+")))

    def execute(self, name, parts, operands):
        if special := getattr(self, f"do_{name}", None):
            special(parts, *operands)
            return
        (target, *sources), kind = operands, parts[-1]
        values = list(map(self.read, sources))
        if is_float(kind):
            exact = ARITHMETIC[name](*(floats(v, kind) for v in values))
            result = rounded(exact, kind)
            if "rz" in parts:
                result -= np.abs(floats(result, kind))[:, 0] > np.abs(exact)[:, 0]
            self.write(target, result)
        elif "wide" in parts:
            a, b = (integers(v, kind).astype(U) for v in values[:2])
            self.write(target, a * b + sum(values[2:]), 2 * width(kind))
        else:
            assert "hi" not in parts and name != "div"
            self.write(target, ARITHMETIC[name](*(integers(v, kind) for v in values)), width(kind))

    def do_mov(self, parts, target, source):
        bits, targets, sources = width(parts[-1]), names(target), names(source)
        share = bits // len(sources)
        value = sum((self.read(s) & ones(share)) << U(share * i) for i, s in enumerate(sources))
        share = bits // len(targets)
        for index, each in enumerate(targets):
            self.write(each, value >> U(share * index), share)

    do_cvta = do_mov

    def do_cvt(self, parts, target, *sources):
        (to, kind), values = parts[-2:], list(map(self.read, sources))
        if not is_float(kind):
            self.write(target, integers(values[0], kind), width(to))
            return
        exact = np.hstack([floats(value, kind) for value in values[::-1]])
        if to == "e2m1x2":
            codes = exact.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
            self.write(target, codes[:, 0] | codes[:, 1] << 4)
            return
        if "satfinite" in parts:
            largest = float(ml_dtypes.finfo(FLOATS[to.removesuffix("x2")]).max)
            exact = exact.clip(-largest, largest)
        self.write(target, rounded(exact, to))

    def do_shl(self, parts, target, value, count):
        count = self.read(count) & ones(32)
        self.write(target, np.where(count < 64, self.read(value) << count, 0), width(parts[-1]))

    def do_shr(self, parts, target, value, count):
        value, count = integers(self.read(value), parts[-1]), self.read(count) & ones(32)
        self.write(target, value >> np.minimum(count, 63).astype(value.dtype), width(parts[-1]))

    def do_shf(self, parts, target, low, high, count):
        assert "wrap" in parts
        both, count = self.joined(low, high), self.read(count) & U(31)
        self.write(target, both << count >> U(32) if parts[0] == "l" else both >> count, 32)

    def do_bfe(self, parts, target, value, start, length):
        field = self.read(value) >> self.read(start)
        self.write(target, integers(field, parts[-1][0] + length), width(parts[-1]))

    def do_prmt(self, parts, target, low, high, selectors):
        assert parts == ["b32"]
        both, result = self.joined(low, high), 0
        for place in range(4):
            selector = self.read(selectors) >> U(4 * place)
            byte = both >> U(8) * (selector & U(7)) & U(0xFF)
            result += np.where(selector & U(8), (byte >> U(7)) * U(0xFF), byte) << U(8 * place)
        self.write(target, result)

    def joined(self, low, high):
        return self.read(high) << U(32) | self.read(low) & ones(32)

    def do_setp(self, parts, target, a, b, other=None):
        assert not is_float(parts[-1])
        holds = COMPARISONS[parts[0]](*(integers(self.read(x), parts[-1]) for x in (a, b)))
        self.write(target, ARITHMETIC[parts[1]](holds, self.read(other) != 0) if other else holds)

    def do_selp(self, parts, target, true, false, which):
        chosen = np.where(self.read(which), self.read(true), self.read(false))
        self.write(target, chosen, width(parts[-1]))

    def do_ld(self, parts, targets, source):
        if parts[0].startswith("param"):
            self.write(targets, self.parameters[int(re.search(r"_(\d+)\]", source)[1])])
            return
        targets, size = names(targets), width(parts[-1]) // 8
        values = np.zeros((THREADS, len(targets)), U)
        indices = self.memory.span(self.address(source)[self.active], size * len(targets))
        values[self.active] = self.memory.data[indices].view(f"u{size}")
        for target, value in zip(targets, values.T, strict=True):
            self.write(target, integers(value, parts[-1]))

    def do_st(self, parts, target, sources):
        values = np.stack([*map(self.read, names(sources))], 1).astype(f"u{width(parts[-1]) // 8}")
        indices = self.memory.span(self.address(target)[self.active], values[0].nbytes)
        self.memory.data[indices] = values[self.active].view(np.uint8)

    def do_cp(self, parts, *operands):
        data = self.memory.data
        if parts[1] == "commit_group":
            self.groups, self.copies = [*self.groups, self.copies], []
        elif parts[1] == "wait_group":
            while len(self.groups) > int(operands[0]):
                for target, source in self.groups.pop(0):
                    data[target] = data[source]
        else:
            addresses = (self.address(each)[self.active] for each in operands[:2])
            self.copies.append([self.memory.span(each, int(operands[2])) for each in addresses])
            data[self.copies[-1][0]] = 0xFF

    def do_elect(self, _, target, *__):
        self.write(target.split("|")[1], LANE == 0)

    def do_shfl(self, parts, target, value, lane, *_):
        lane = self.read(lane).astype(int) % 32
        source = {"bfly": LANE ^ lane, "idx": lane}[parts[1]]
        self.write(target.split("|")[0], self.read(value)[32 * WARP + source])

    def do_ldmatrix(self, parts, targets, source):
        """Lanes `8 * i` on give the addresses of the rows of matrix `i`."""
        assert "trans" not in parts
        rows = self.memory.data[self.memory.span(self.address(source), 16)].view(np.uint32)
        for index, target in enumerate(names(targets)):
            self.write(target, rows[32 * WARP + 8 * index + QUAD, LANE % 4])

    def do_mma(self, parts, targets, left, right, sums):
        assert parts[2:] == ["m16n8k16", "row", "col", "f32", "bf16", "bf16", "f32"]
        a, b = np.zeros((4, 16, 16)), np.zeros((4, 16, 8))
        for half in 0, 1:
            for i, name in enumerate(names(left)):
                value = floats(self.read(name), "bf16x2")[:, half]
                a[WARP, QUAD + 8 * (i % 2), PAIR + half + 8 * (i // 2)] = value
            for i, name in enumerate(names(right)):
                b[WARP, PAIR + half + 8 * i, QUAD] = floats(self.read(name), "bf16x2")[:, half]
        places = [(WARP, QUAD + 8 * (i // 2), PAIR + i % 2) for i in range(4)]
        before = np.zeros((4, 16, 8), np.float32)
        for place, name in zip(places, names(sums), strict=True):
            before[place] = floats(self.read(name), "f32")[:, 0]
        a, b = a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16)
        after = np.asarray(nf.emulation.matmul(a, b, before, accumulator="A100"))
        for place, target in zip(places, names(targets), strict=True):
            self.write(target, after[place].view(np.uint32))


def names(operand):
    return re.findall(r"[^{},\s]+", operand)
