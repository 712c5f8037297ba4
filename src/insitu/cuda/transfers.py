"""Makes `send` and `recv` fit NCCL, whose transfers have no tags and block until they are done.

Sends round a ring would each wait for a receive that comes after them. So where it can, a send and
its receive become one `collective-permute`. Any other send runs where it is posted, and any other
receive where it is awaited.
"""

from __future__ import annotations

from collections import defaultdict

from insitu.hlo import Builder, Computation, Instruction, Module
from insitu.hlo.collectives import PERMUTE
from insitu.passes.dead_code import remove_dead_code
from insitu.passes.editor import Editor


def pair_transfers(module: Module) -> None:
    channels: dict[int, list[tuple[Computation, Instruction]]] = defaultdict(list)
    for computation in module.computations:
        for inst in computation.instructions:
            if inst.opcode in ("post-send", "await-recv"):
                channels[_post_of(inst).attrs["tag"]].append((computation, inst))
    send_of: dict[Instruction, Instruction] = {}
    for ends in channels.values():
        if len({computation for computation, _ in ends}) == 1:
            send_of |= _matched([inst for _, inst in ends])
    posts = {inst: _post_of(inst) for ends in channels.values() for _, inst in ends}
    paired = set(send_of.values())

    def edit(b: Builder, inst: Instruction) -> Instruction | None:
        if inst in send_of:
            pairs = posts[inst].attrs["source_target_pairs"]
            return b.op(PERMUTE, send_of[inst].operands[0], source_target_pairs=pairs)
        if inst.opcode == "await-recv":
            return b.op("await-recv", shape=inst.shape, **posts[inst].attrs)
        if inst.opcode in ("post-recv", "await-send") or inst in paired:
            return b.op("undefined", shape=inst.shape)
        return None

    if channels:
        for computation in module.computations:
            Editor(computation).replace_each(edit)
        remove_dead_code(module)


def _post_of(inst: Instruction) -> Instruction:
    return inst.operands[1].operands[0] if inst.opcode == "await-recv" else inst


def _matched(ends: list[Instruction]) -> dict[Instruction, Instruction]:
    """The send of each receive on one channel, if each comes in time and is of the same form."""
    sends = [inst for inst in ends if inst.opcode == "post-send"]
    receives = [inst for inst in ends if inst.opcode == "await-recv"]
    position = {inst: n for n, inst in enumerate(ends)}
    send_of = dict(zip(receives, sends, strict=False))
    fits = all(
        position[send] < position[receive]
        and send.operands[0].shape == receive.shape
        and send.attrs == _post_of(receive).attrs
        for receive, send in send_of.items()
    )
    return send_of if fits and len(sends) == len(receives) else {}
