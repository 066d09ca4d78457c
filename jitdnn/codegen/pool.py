"""The thread pool's machine code.

A job is one phase, and its tasks are grouped into units. Each worker's slot holds a range of units.
It takes them from the front of its own range, then steals from the back of the others'. The caller
is worker 0. It waits for units, never for threads, so a job ends even if no other thread wakes.
"""

from collections.abc import Iterator

from jitdnn.codegen.builder import Builder
from jitdnn.codegen.index import Index, minimum, symbol
from jitdnn.codegen.kernel import HEADER
from jitdnn.codegen.target import Target
from jitdnn.codegen.value import I32, I64, POINTER, Type, Value

# Byte offsets into the pool's state. Gaps of 128 bytes prevent false sharing.
ACQUIRE, RELEASE, YIELD, GET_NATIVE_ID, _THREAD_NUMBER = 0, 8, 16, 24, 32
# For `run_in_team`: what its first thread runs, and whether that has returned.
_RUN, _TABLE, _WORKERS, _IS_OVER = 40, 48, 56, 64
_BUSY = 128
_TASKS, _FRAME, _COUNT, _UNITS = 256, 264, 272, 280
_FINISHED = 384
SLOTS, SLOT_BYTES = 512, 128
# Byte offsets into a slot.
_RANGE, _ASLEEP, _DISMISSED, LOCK, OWNER, NUMBER, NATIVE_ID = 0, 8, 16, 24, 32, 40, 48

# A range is packed in one i64, from the lowest bits up: its first unit, its end, the worker count.
_FIELD_BITS = 20
_UNITS_PER_WORKER = 64
_SPINS_PER_YIELD = 256


def pool_ir(target: Target) -> str:
    """A module with `parallel`, as kernels call it, and `serve(slot)`, the body of a thread.

    `dismiss(pool, worker)` ends a thread, and leaves its slot ready for another.

    `parallel_in_team` runs on OpenMP's threads instead. Its `pool` holds the addresses of
    `GOMP_parallel` and `omp_get_thread_num`.

    `run_in_team(run, table)` takes a kernel whose table names that pool, and changes the table.
    One team serves all its phases, which saves two of OpenMP's barriers in each.
    """
    k = Builder(target)
    with k.function("work", {"pool": POINTER, "worker": I64, "workers": I64}):
        _work(k)
    job = {"pool": POINTER, "tasks": POINTER, "frame": POINTER, "count": I64, "workers": I64}
    with k.function("publish", job):
        _publish(k)
    with k.function("parallel", job, exported=True):
        _parallel(k)
    with k.function("member", {"pool": POINTER}):
        number = k.call(_read(k, _THREAD_NUMBER, POINTER), returns=I32).cast("zext", "i64")
        _, _, workers = _unpack_range(_read(k, SLOTS + _RANGE))
        k.call("work", k.lookup("pool", POINTER), number, workers)
    with k.function("parallel_in_team", job, exported=True):
        _parallel_in_team(k)
    with k.function("keep_core", {}) as function:
        function.result = k.constant(I32, 0)
    with k.function("resident", {"pool": POINTER}):
        _resident(k)
    with k.function("run_in_team", {"run": POINTER, "table": POINTER}, exported=True):
        _run_in_team(k)
    with k.function("serve", {"slot": POINTER}, exported=True):
        _serve(k)
    with k.function("dismiss", {"pool": POINTER, "worker": I64}, exported=True):
        _dismiss(k)
    return k.module()


def _parallel(k: Builder) -> None:
    pool, tasks, frame = (k.lookup(name, POINTER) for name in ("pool", "tasks", "frame"))
    count, zero = symbol("count"), k.integer(0)
    workers = minimum(symbol("workers"), count)

    inline = k.variable(k.integer(1))  # The caller works alone if another call has the pool.
    with k.when(workers > 1):
        inline.set(_update(k, "xchg", _BUSY, k.integer(1)))
    with k.when(inline.get() > 0):
        k.call(tasks, frame, zero, k.integer(count), zero)
    with k.when(inline.get().equals(0)):
        k.call("publish", pool, tasks, frame, k.integer(count), k.integer(workers))
        for worker in k.range("worker", workers):
            _wake(k, _slot(worker))
        k.call("work", pool, zero, k.integer(workers))
        with k.forever("join") as leave_if:
            for _ in _spins(k, _SPINS_PER_YIELD):
                leave_if(_read(k, _FINISHED).equals(k.integer(_units(count, workers))))
        _update(k, "xchg", _BUSY, zero)


def _parallel_in_team(k: Builder) -> None:
    start_team, thread_number = _read(k, 0, POINTER), _read(k, 8, POINTER)
    workers = minimum(symbol("workers"), symbol("count"))
    with k.when(workers > 0):
        # Each calling thread has a team of its own, so the job's state is on its stack.
        state = k.define(POINTER, f"alloca i8, {k.integer(_slot(workers))}, align {SLOT_BYTES}")
        k.bind("state", state)
        k.emit(f"store {thread_number}, {k.address('state', _THREAD_NUMBER)}")
        tasks, frame = k.lookup("tasks", POINTER), k.lookup("frame", POINTER)
        k.call("publish", state, tasks, frame, k.integer(symbol("count")), k.integer(workers))
        _start_team(k, start_team, "member", state)


def _run_in_team(k: Builder) -> None:
    header = {name: k.address("table", 8 * word) for word, name in enumerate(HEADER)}
    k.bind("pool", k.define(POINTER, f"load ptr, {header['pool']}"))
    workers = k.index("workers", k.define(I64, f"load i64, {header['workers']}"))
    state = k.define(POINTER, f"alloca i8, {k.integer(_slot(workers))}, align {SLOT_BYTES}")
    k.bind("state", state)
    for word in k.range("word", _slot(workers) // 8):
        k.emit(f"store i64 0, {k.address('state', 8 * word)}")
    # A thread that yielded on a busy machine would come late to the barrier that ends the team.
    fields = {_THREAD_NUMBER: _read(k, 8, POINTER), YIELD: Value(k, POINTER, "@keep_core")}
    fields |= {_RUN: k.lookup("run", POINTER), _TABLE: k.lookup("table", POINTER)}
    for field, value in (fields | {_WORKERS: k.integer(workers)}).items():
        k.emit(f"store {value}, {k.address('state', field)}")
    k.emit(f"store ptr @parallel, {header['parallel']}")
    k.emit(f"store {state}, {header['pool']}")
    _start_team(k, _read(k, 0, POINTER), "resident", state)


def _resident(k: Builder) -> None:
    """The team's first thread runs the kernel, and the others serve as its pool meanwhile."""
    number = k.call(_read(k, _THREAD_NUMBER, POINTER), returns=I32).cast("zext", "i64")
    with k.when(number.equals(0)):
        k.call(_read(k, _RUN, POINTER), _read(k, _TABLE, POINTER))
        _update(k, "xchg", _IS_OVER, k.integer(1))
    own_range = _slot(k.index("worker", number)) + _RANGE
    with k.when(number < _read(k, _WORKERS)), k.forever("serve") as end_if:
        for _ in _spins(k, _SPINS_PER_YIELD):
            end_if(_read(k, _IS_OVER) > 0)
            first, end, workers = _unpack_range(_read(k, own_range))
            with k.when(first < end):
                k.call("work", k.lookup("pool", POINTER), number, workers)


def _start_team(k: Builder, start: Value, body: str, state: Value) -> None:
    # Ask for the default team size, since OpenMP ends the threads that a smaller one omits.
    default_size = no_flags = k.constant(I32, 0)
    k.call(start, Value(k, POINTER, f"@{body}"), state, default_size, no_flags)


def _publish(k: Builder) -> None:
    """Describes a job, and then gives each worker its range of it."""
    count, workers = symbol("count"), symbol("workers")
    units = _units(count, workers)
    job = {_TASKS: k.lookup("tasks", POINTER), _FRAME: k.lookup("frame", POINTER)}
    job |= {_COUNT: k.integer(count), _UNITS: k.integer(units), _FINISHED: k.integer(0)}
    for field, value in job.items():
        k.emit(f"store {value}, {k.address('pool', field)}")
    for worker in k.range("worker", workers):
        first, end = (k.integer(edge * units // workers) for edge in (worker, worker + 1))
        packed = first | (end << _FIELD_BITS) | (k.integer(workers) << (2 * _FIELD_BITS))
        _update(k, "xchg", _slot(worker) + _RANGE, packed)


def _units(count: Index, workers: Index) -> Index:
    return minimum(workers * _UNITS_PER_WORKER, count)


def _serve(k: Builder) -> None:
    k.bind("pool", k.define(POINTER, f"load ptr, {k.address('slot', OWNER)}"))
    worker = k.index("worker", k.define(I64, f"load i64, {k.address('slot', NUMBER)}"))
    slot = _slot(worker)
    _update(k, "xchg", slot + NATIVE_ID, k.call(_read(k, GET_NATIVE_ID, POINTER), returns=I64))

    def is_wanted() -> Value:
        first, end, _ = _unpack_range(_read(k, slot + _RANGE))
        return (first < end) | (_read(k, slot + _DISMISSED) > 0)

    with k.forever("serve") as end_if:
        with k.forever("watch") as leave_if:
            for _ in _spins(k, k.target.family.spins):
                leave_if(is_wanted())
            _update(k, "xchg", slot + _ASLEEP, k.integer(1))
            # A waker that clears the flag releases the lock, so this thread must then acquire it.
            sleeps = k.variable(k.integer(1))
            with k.when(is_wanted()):
                sleeps.set(k.integer(1) - _update(k, "xchg", slot + _ASLEEP, k.integer(0)))
            with k.when(sleeps.get() > 0):
                lock, wait = _read(k, slot + LOCK, POINTER), k.constant(I32, 1)
                k.call(_read(k, ACQUIRE, POINTER), lock, wait, returns=I32)
        end_if(_read(k, slot + _DISMISSED) > 0)
        _, _, workers = _unpack_range(_read(k, slot + _RANGE))
        k.call("work", k.lookup("pool", POINTER), k.integer(worker), workers)
    _update(k, "xchg", slot + _DISMISSED, k.integer(0))


def _dismiss(k: Builder) -> None:
    slot = _slot(symbol("worker"))
    _update(k, "xchg", slot + _DISMISSED, k.integer(1))
    _wake(k, slot)
    with k.forever("farewell") as leave_if:
        for _ in _spins(k, _SPINS_PER_YIELD):
            leave_if(_read(k, slot + _DISMISSED).equals(0))


def _wake(k: Builder, slot: Index) -> None:
    with k.when(_update(k, "xchg", slot + _ASLEEP, k.integer(0)) > 0):
        k.call(_read(k, RELEASE, POINTER), _read(k, slot + LOCK, POINTER))


def _work(k: Builder) -> None:
    worker = symbol("worker")
    finished = k.variable(k.integer(0), "finished")
    for distance in k.range("victim", symbol("workers")):
        victim = _slot((worker + distance) % symbol("workers")) + _RANGE
        is_own = k.integer(distance).equals(0)
        with k.forever("claim") as leave_if:
            packed = _read(k, victim)
            first, end, workers = _unpack_range(packed)
            # A thread still awake from a job with more workers has no scratch in this one.
            leave_if((first >= end) | (k.integer(worker) >= workers))
            rest = (packed + 1).where(is_own, packed - (1 << _FIELD_BITS))
            with k.when(_compare_exchange(k, victim, packed, rest)):
                # The job cannot end before this unit is reported, so its fields are stable.
                _run_unit(k, first.where(is_own, end - 1))
                finished.set(finished.get() + 1)
    with k.when(finished.get() > 0):
        _update(k, "add", _FINISHED, finished.get())


def _run_unit(k: Builder, unit: Value) -> None:
    count, units = (k.index("job", _read(k, field)) for field in (_COUNT, _UNITS))
    # This is count * edge // units, arranged so that the product cannot overflow.
    first, last = (
        k.integer(count // units * edge + count % units * edge // units)
        for edge in (k.index("unit", unit), k.index("unit", unit + 1))
    )
    tasks, frame = _read(k, _TASKS, POINTER), _read(k, _FRAME, POINTER)
    k.call(tasks, frame, first, last, k.integer(symbol("worker")))


def _spins(k: Builder, count: int) -> Iterator[None]:
    """A spin loop of `count` passes, which now and then yields the core to other threads."""
    intrinsic, operands = k.target.family.pause
    for _ in k.range("patience", count // _SPINS_PER_YIELD):
        for _ in k.range("spin", _SPINS_PER_YIELD):
            yield
            k.call(intrinsic, *(k.constant(I32, operand) for operand in operands))
        k.call(_read(k, YIELD, POINTER), returns=I32)


def _slot(worker: Index) -> Index:
    return SLOTS + SLOT_BYTES * worker


def _unpack_range(packed: Value) -> tuple[Value, Value, Value]:
    mask = (1 << _FIELD_BITS) - 1
    return packed & mask, (packed >> _FIELD_BITS) & mask, packed >> (2 * _FIELD_BITS)


def _read(k: Builder, field: Index, type: Type = I64) -> Value:
    return k.define(type, f"load atomic {type}, {k.address('pool', field)} seq_cst, align 8")


def _update(k: Builder, operation: str, field: Index, value: Value) -> Value:
    """Changes a field atomically, and gives what it held."""
    return k.define(I64, f"atomicrmw {operation} {k.address('pool', field)}, {value} seq_cst")


def _compare_exchange(k: Builder, field: Index, expected: Value, new: Value) -> Value:
    instruction = f"cmpxchg {k.address('pool', field)}, {expected}, {new} seq_cst seq_cst"
    return k.define(Type("i1"), f"extractvalue {k.define(Type('{i64, i1}'), instruction)}, 1")
