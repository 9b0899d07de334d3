"""Which program does which item, and when it may start. An item is one job for one block of tokens.

The loader picks each item and posts it to the other warps. Items are dealt out in advance, unless a layer's two
stages overlap. Then the tokens before `early` go first in both stages:

- a program of stage 1 lets the next kernel start only once its share of those tokens is in memory;
- so stage 2 can work on them on any multiprocessor that falls free, and waits for the end of stage 1 only before
  it goes past them. Its programs start at different times, and draw their items from a counter.

No program ever waits for another of its own kernel, so none needs the others to be resident.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from blrinfer.kernels.hopper.primitives import instruction
from blrinfer.kernels.tuning import HOPPER_BLOCK_M

_M = gl.constexpr(HOPPER_BLOCK_M)
_FIELDS = gl.constexpr(12)  # of a Job, with its four targets


@gluon.jit
def locate(schedule: gl.tuple, item: gl.tensor) -> gl.tuple:
    """Return the place of the item's job in the table, and its first token. After the last item that is `tokens`."""
    tokens, group, jobs_at, count = schedule
    row_blocks = gl.cdiv(tokens, _M)
    # A group of token blocks takes each job together.
    first, within = item // (group * count) * group, item % (group * count)
    size = gl.maximum(gl.minimum(row_blocks - first, group), 1)
    # TMA takes twice as long over rows that are out of bounds, so the last block moves back and repeats some tokens.
    token = gl.minimum((first + within % size) * _M, gl.maximum(tokens - _M, 0))
    return jobs_at + within // size * _FIELDS, gl.where(item < row_blocks * count, token, tokens)


@gluon.jit
def next_item(turn: gl.tensor, counter: gl.tensor, early: gl.tensor, INNER: gl.constexpr) -> gl.tensor:
    """Return this program's item in a turn after the first. Dealt items go left to right, then right to left."""
    item = turn * gl.num_programs(0)
    item += gl.where(turn % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    if not INNER and early > 0:
        item = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed").to(gl.int32)
    return item


@gluon.jit
def wait_for_source(token: gl.tensor, early: gl.tensor, INNER: gl.constexpr) -> None:
    """Wait for the kernel before. Every access to source and target, but the copier's, comes after a later post."""
    if INNER or token + _M > early:
        instruction("griddepcontrol.wait; // $0")


@gluon.jit
def release_next_kernel(token: gl.tensor, early: gl.tensor, INNER: gl.constexpr) -> None:
    """Let the next kernel start. The storer calls this before each item, and only the first release counts."""
    if INNER:
        if token + _M > early:
            if early > 0:
                instruction("cp.async.bulk.wait_group 0; fence.proxy.async; fence.acq_rel.gpu; // $0")
            instruction("griddepcontrol.launch_dependents; // $0")
    else:
        instruction("griddepcontrol.launch_dependents; // $0")


@gluon.jit
def post(mailbox: gl.tuple, turn: gl.tensor, job: gl.tensor, token: gl.tensor) -> None:
    """Post an item. There is room for two, and the loader is never further ahead of the storer than that."""
    letters, posted = mailbox
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    letters.index(turn % 2).store(gl.full([1], job.to(gl.int64) << 32 | token, gl.int64, layout))
    mbarrier.arrive(posted.index(turn % 2))


@gluon.jit
def receive(mailbox: gl.tuple, turn: gl.tensor, WARPS: gl.constexpr) -> gl.tuple:
    letters, posted = mailbox
    mbarrier.wait(posted.index(turn % 2), turn // 2 % 2)
    letter = gl.max(letters.index(turn % 2).load(gl.BlockedLayout([1], [32], [WARPS], [0])), 0)
    return (letter >> 32).to(gl.int32), letter.to(gl.int32)
