"""Fusion at two levels. Stages over the same index join a *nest*, and pass values in registers.
Nests that use one another's results row by row join a *kernel*, and pass blocks of rows through the cache.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Self, TypeVar

from rillet._src.compiler.contraction import row_run
from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.poly import flatten, is_nonnegative, reindex, stride, typical, variables_of
from rillet._src.compiler.stage import Body, Stage
from rillet._src.core.dims import Dim, Dims, product

_MAX_NEST_WORK = 600
_MAX_NEST_BUFFERS = 48
_MAX_KERNEL_NESTS = 64
_MAX_ROW_BYTES = 1 << 20
_SMALL_WORK = 1 << 15  # elements that one thread does in a few microseconds
_SHARED_OPERAND_BYTES = 96 << 10  # a right operand that stays in cache however many blocks pass over it

_next_serial = itertools.count().__next__
Member = TypeVar("Member")


class _Group(Generic[Member]):
    """A node of the schedule. Sorting by `position` always gives a valid order."""

    def __init__(self, member: Member) -> None:
        self.members = [member]
        self.position: tuple[int, ...] = (_next_serial(),)
        self.before: dict[Self, None] = {}
        self.after: dict[Self, None] = {}

    def absorb(self, earlier: Self) -> None:
        self.members = earlier.members + self.members


Group = TypeVar("Group", bound=_Group[Any])


def _merge_greedily(
    members: Sequence[Member],
    needs: Callable[[Member], Iterable[Member]],
    start: Callable[[Member], Group],
    can_join: Callable[[Group, Group], bool],
) -> list[Group]:
    """Take members in order, and join each to those of its producers that it can without a cycle."""
    group_of: dict[Member, Group] = {}
    for member in members:
        group = group_of[member] = start(member)
        for needed in needs(member):
            if needed in group_of and group_of[needed] is not group:
                group.before[group_of[needed]] = group_of[needed].after[group] = None
        joined = True
        while joined:
            joined = False
            for producer in sorted(group.before, key=lambda other: other.position, reverse=True):
                position = _position_between(producer, group)
                if position is not None and can_join(producer, group):
                    _join(producer, group, position)
                    group_of.update(dict.fromkeys(producer.members, group))
                    joined = True
                    break
    return sorted(dict.fromkeys(group_of.values()), key=lambda group: group.position)


def _position_between(producer: Group, consumer: Group) -> tuple[int, ...] | None:
    """The first position after all that the two need, if that is before all that needs them."""
    latest = max(other.position for other in consumer.before)
    position = latest if latest == producer.position else (*latest, -_next_serial())
    followers = [other for other in (*producer.after, *consumer.after) if other is not consumer]
    return position if all(other.position > position for other in followers) else None


def _join(producer: Group, consumer: Group, position: tuple[int, ...]) -> None:
    del consumer.before[producer], producer.after[consumer]
    for other in producer.before:
        del other.after[producer]
        consumer.before[other] = other.after[consumer] = None
    for other in producer.after:
        del other.before[producer]
        consumer.after[other] = other.before[consumer] = None
    consumer.position = position
    consumer.absorb(producer)


def _is_flat(stage: Stage) -> bool:
    """Whether its shape is irrelevant: every access is in row-major order, or to a single element."""
    return all(index == stage.body.flat or not variables_of(index) for index in stage.body.indices)


class Nest(_Group[Stage]):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.dims = stage.dims
        self.contraction = stage if stage.kind == "contract" else None
        self.reduces = stage.kind == "reduce"
        self.one_at_a_time = stage.body.vectorises_terms()
        self.flat = _is_flat(stage) and not stage.body.reductions
        self.work = stage.body.work
        self.read = set(stage.read)
        self.alone = stage.in_order or not isinstance(stage.target, Buffer)

    def absorb(self, earlier: Nest) -> None:
        self.dims = _shared_dims(earlier, self) or ()
        super().absorb(earlier)
        self.contraction = self.contraction or earlier.contraction
        self.reduces |= earlier.reduces
        self.one_at_a_time |= earlier.one_at_a_time
        self.flat &= earlier.flat
        self.work += earlier.work
        self.read |= earlier.read

    @functools.cached_property
    def body(self) -> Body:
        """For when the nest is complete."""
        if len(self.members) == 1:
            return self.members[0].body
        maps = [
            (stage, functools.partial(reindex, dims=self.dims, new_dims=stage.dims)) for stage in self.members
        ]
        return Body(self.dims, maps)


def _shared_dims(a: Nest, b: Nest) -> Dims | None:
    """A shape for both, in which the innermost axis of neither is cut up."""
    if a.flat or b.flat:
        return b.dims if a.flat else a.dims
    last = [[size for size in nest.dims if size != 1][-1:] for nest in (a, b)]
    if last[0] != last[1]:
        return None
    return max(a, b, key=lambda nest: (bool(nest.contraction), len(nest.dims) - nest.dims.count(1))).dims


def _can_share_nest(producer: Nest, consumer: Nest) -> bool:
    both = producer, consumer
    if producer.alone or consumer.alone or product(producer.dims) != product(consumer.dims):
        return False
    if (
        producer.work + consumer.work > _MAX_NEST_WORK
        or len(producer.read | consumer.read) > _MAX_NEST_BUFFERS
    ):
        return False
    if all(nest.contraction or nest.reduces for nest in both) or _shared_dims(producer, consumer) is None:
        return False
    if any(nest.one_at_a_time for nest in both) and min(both, key=lambda nest: nest.one_at_a_time).work > 4:
        return False
    return all(_meet_in_step(a, b) for a, b in itertools.permutations(both))


def _meet_in_step(writing: Nest, reading: Nest) -> bool:
    """Whether the one reads what the other writes only at the element that both are at."""
    for writer in writing.members:
        if writer.target not in reading.read:
            continue
        assert isinstance(writer.target, Buffer)
        if writer.place is not None or len(writer.target.writers) > 1:
            return False
        for reader in reading.members:
            if any(extent.cell is writer.target for extent in reader.body.varying):
                return False
            offsets = [offset for buffer, offset in reader.body.loads if buffer is writer.target]
            if offsets and (reader.body.reductions or any(offset != reader.body.flat for offset in offsets)):
                return False
    return True


def row_axes(dims: Dims, rows: Dim) -> int | None:
    """How many leading axes make up that many rows."""
    return next((count for count in range(len(dims) + 1) if product(dims[:count]) == rows), None)


def _stays_in_row(body: Body, rows: Dim, buffer: Buffer, offset: Dim) -> bool:
    axes, buffer_axes = row_axes(body.dims, rows), row_axes(buffer.dims, rows)
    if axes is None or buffer_axes is None:
        return False
    row, length = flatten(body.index[:axes], body.dims[:axes]), product(buffer.dims[buffer_axes:])
    rest = offset - row * length
    if variables_of(rest) & variables_of(row):
        return False
    # An access that is always made is in the buffer for the first and the last row, and so in every row.
    guarded = any(node.kind == "within" for node in body.nodes)
    return not guarded or (is_nonnegative(rest) and is_nonnegative(length - 1 - rest))


def _ways_to_cut(nest: Nest) -> list[Dim]:
    """The numbers of rows in which a nest can be done."""
    body = nest.body
    if nest.alone or body.varying:
        return []
    small = typical(body.size * body.terms) <= _SMALL_WORK and isinstance(body.size * body.terms, int)
    last = len(body.dims) if nest.contraction is None else _axes_outside_tiles(body)
    counts = [product(body.dims[:axes]) for axes in range(1, last + 1)]
    return [1] * small + [rows for rows in dict.fromkeys(counts) if rows != 1]


def _axes_outside_tiles(body: Body) -> int:
    """How many leading axes of a contraction can be cut without slowing it."""
    left, right = (operand.data for operand in body.reductions[0].operands)
    runs, rows_at = row_run(body.variables[:-1], left[1], right[1])
    # Each block fetches the right operand again, and a tile's rows must stay evenly spaced.
    is_small = right[0].typical_bytes <= _SHARED_OPERAND_BYTES
    outer = [variable for run in runs[: 1 if rows_at == 0 and is_small else rows_at] for variable in run]
    if not outer or not (
        is_small or stride(right[1], outer[0]) != 0 or typical(body.size) >= right[0].typical_bytes
    ):
        return 0
    return body.index.index(outer[-1].poly) + 1


class Kernel(_Group[Nest]):
    def __init__(self, nest: Nest, threads: int) -> None:
        super().__init__(nest)
        balanced: Callable[[int], bool] = lambda rows: rows % threads == 0 or rows >= 6 * threads
        cuts = _ways_to_cut(nest)
        self.cuts = [rows for rows in cuts if 1 in cuts or balanced(typical(rows))]
        self._agreed: list[Dim] = []

    @property
    def rows(self) -> Dim | None:
        """What its nests are cut by; None for a single nest, which is cut as suits it."""
        return max(self.cuts, key=typical) if len(self.members) > 1 else None

    def absorb(self, earlier: Kernel) -> None:
        super().absorb(earlier)
        self.cuts = self._agreed

    def can_follow(self, producer: Kernel) -> bool:
        if len(producer.members) + len(self.members) > _MAX_KERNEL_NESTS:
            return False
        ours, theirs = _accesses(self.members), _accesses(producer.members)
        shared = [b for b in ours if b in theirs and any(writes for _, _, writes in ours[b] + theirs[b])]

        def works(rows: Dim) -> bool:
            return rows == 1 or all(
                buffer.typical_bytes <= _MAX_ROW_BYTES * typical(rows)
                and _stays_in_row(body, rows, buffer, offset)
                for buffer in shared
                for body, offset, _ in ours[buffer] + theirs[buffer]
            )

        self._agreed = [rows for rows in self.cuts if rows in producer.cuts and works(rows)]
        return bool(self._agreed)

    @functools.cached_property
    def blocked_buffers(self) -> list[Buffer]:
        """The buffers that it both writes and reads, always within the present row."""
        rows = self.rows
        if rows is None or rows == 1:
            return []
        return [
            buffer
            for buffer, accesses in _accesses(self.members).items()
            if len({writes for _, _, writes in accesses}) == 2
            and all(_stays_in_row(body, rows, buffer, offset) for body, offset, _ in accesses)
        ]


def _accesses(nests: Sequence[Nest]) -> dict[Buffer, list[tuple[Body, Dim, bool]]]:
    found: dict[Buffer, list[tuple[Body, Dim, bool]]] = {}
    for nest in nests:
        body = nest.body
        for buffer, offset in body.loads:
            found.setdefault(buffer, []).append((body, offset, False))
        for item in body.items:
            if isinstance(item.stage.target, Buffer):
                found.setdefault(item.stage.target, []).append((body, item.offset, True))
    return found


def fuse(stages: Sequence[Stage], threads: int) -> list[Kernel]:
    nests = _merge_greedily(stages, Stage.needs, Nest, _can_share_nest)
    return _merge_greedily(
        nests, lambda nest: nest.before, lambda nest: Kernel(nest, threads), lambda a, b: b.can_follow(a)
    )
