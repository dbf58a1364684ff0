"""What a V100 has room for, from a kernel's real sm_70 build."""

import struct
from typing import NamedTuple

SMS = 80
MAX_BLOCK, MAX_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
SHARED_BYTES, SHARED_BYTES_UNASKED = 96 << 10, 48 << 10
_SCHEDULERS, _REGISTERS_OF_A_SCHEDULER, _WARPS, _BLOCKS = 4, 16384, 64, 32  # of an SM
_LAUNCH_BOUNDS = b"\x04\x05\x0c\x00"  # EIATTR_MAX_THREADS, and the size of its value


def _round_up(value, unit):
    return -(-value // unit) * unit


class Resources(NamedTuple):
    registers: int
    shared_bytes: int
    launch_bound: int

    @property
    def _warps_of_an_sm(self):
        of_a_warp = _round_up(32 * self.registers, 256)
        return min(_WARPS, _REGISTERS_OF_A_SCHEDULER // of_a_warp * _SCHEDULERS)

    @property
    def max_threads(self):
        return min(self.launch_bound, 32 * self._warps_of_an_sm)

    def blocks_of_an_sm(self, threads, dynamic_bytes):
        if threads > self.max_threads:
            return 0
        shared = _round_up(self.shared_bytes + dynamic_bytes, 256)
        return min(
            _BLOCKS, self._warps_of_an_sm // -(-threads // 32), SHARED_BYTES // (shared or 1)
        )


def read(elf):
    """Each kernel's resources, by name."""
    start, size, count, names_at = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ4xI", elf, start + at * size) for at in range(count)]
    names = elf[headers[names_at][1] :][: headers[names_at][2]].decode()
    sections = {names[name : names.index("\0", name)]: fields for name, *fields in headers}

    def resources(kernel):
        offset, length, _ = sections[f".nv.info.{kernel}"]
        bound = elf[offset : offset + length].partition(_LAUNCH_BOUNDS)[2][:4]
        return Resources(
            registers=sections[f".text.{kernel}"][2] >> 24,
            shared_bytes=sections.get(f".nv.shared.{kernel}", (0, 0))[1],
            launch_bound=int.from_bytes(bound, "little") or MAX_BLOCK[0],
        )

    kernels = (name.removeprefix(".text.") for name in sections if name.startswith(".text."))
    return {kernel: resources(kernel) for kernel in kernels}
