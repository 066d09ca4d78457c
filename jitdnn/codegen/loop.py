"""The text of a counted loop, with the pointers that move along with it.

LLVM's loop strength reduction would find those pointers too, but it takes a third of the compile
time to do so. Here every value that goes round the loop passes through `freeze`, which costs no
instruction, and hides from that pass that the value grows in equal steps.
"""

from collections.abc import Mapping, Sequence


class Loop:
    """Its methods take and give the names of values in the IR."""

    def __init__(self, name: str, count: str) -> None:
        self._name, self._count = name, count
        self._is_counter_used = False
        # For each stride in bytes, the moving pointers by where they start.
        self._pointers: dict[str, dict[str, str]] = {}
        # The lines before the loop, and those at the top and the bottom of each pass.
        self._before: list[str] = []
        self._phis: list[str] = []
        self._top: list[str] = []
        self._bottom: list[str] = []

    def counter(self) -> str:
        """The number of the pass, from 0."""
        self._is_counter_used = True
        return f"%{self._name}"

    def pointer(self, start: str, stride: str, name: str) -> str:
        """A pointer that moves `stride` bytes with each pass. A new one is called `name`."""
        return self._pointers.setdefault(stride, {}).setdefault(start, name)

    def lines(self, body: Sequence[str], runs: str) -> list[str]:
        """The whole loop, which is skipped unless the condition `runs` holds."""
        name = self._name
        for number, (stride, pointers) in enumerate(self._pointers.items()):
            if len(pointers) == 1:
                [(start, pointer)] = pointers.items()
                self._move(pointer, start, stride)
            else:
                self._move_together(pointers, f"%{name}.offset{number}", stride)
        # Counting down to zero takes one instruction and one register fewer.
        first, step, last = (0, 1, self._count) if self._is_counter_used else (self._count, -1, 0)
        self._count_in(f"%{name}", first, step)
        return [
            f"  br i1 {runs}, label %{name}.begin, label %{name}.end",
            f"{name}.begin:",
            *self._before,
            f"  br label %{name}.loop",
            f"{name}.loop:",
            *self._phis,
            *self._top,
            *body,
            f"  br label %{name}.repeat",
            f"{name}.repeat:",
            *self._bottom,
            f"  %{name}.done = icmp eq i64 %{name}.stepped, {last}",
            f"  br i1 %{name}.done, label %{name}.end, label %{name}.loop",
            f"{name}.end:",
        ]

    def _move(self, pointer: str, start: str, stride: str) -> None:
        """It moves before each pass. A move after a load would make Arm give up `fmla` by lane."""
        self._before += [
            f"  {pointer}.back = sub i64 0, {stride}",
            f"  {pointer}.early = getelementptr i8, ptr {start}, i64 {pointer}.back",
        ]
        self._phi(f"{pointer}.last", "ptr", f"{pointer}.early", pointer)
        self._top += [
            f"  {pointer}.stepped = getelementptr i8, ptr {pointer}.last, i64 {stride}",
            f"  {pointer} = freeze ptr {pointer}.stepped",
        ]

    def _move_together(self, pointers: Mapping[str, str], offset: str, stride: str) -> None:
        """Pointers with the same stride share one offset, so that one addition moves them all."""
        self._count_in(offset, 0, stride)
        for start, pointer in pointers.items():
            self._top.append(f"  {pointer} = getelementptr i8, ptr {start}, i64 {offset}")

    def _count_in(self, integer: str, first: str | int, step: str | int) -> None:
        self._phi(integer, "i64", first, f"{integer}.next")
        self._bottom.append(f"  {integer}.stepped = add i64 {integer}, {step}")
        self._bottom.append(f"  {integer}.next = freeze i64 {integer}.stepped")

    def _phi(self, value: str, type: str, first: str | int, later: str) -> None:
        sources = f"[{first}, %{self._name}.begin], [{later}, %{self._name}.repeat]"
        self._phis.append(f"  {value} = phi {type} {sources}")
