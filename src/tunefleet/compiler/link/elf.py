"""Puts the weights into a library that was linked with a placeholder for them.

An assembler and a linker would each hold several copies, and take seconds over a large model.
"""

import struct
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

_PT_LOAD = 1


class _Layout(NamedTuple):
    """Where the fields lie in the file's header, in a segment's and in a section's."""

    word: str
    segment_table: int
    section_table: int
    table_sizes: int
    segment_offset: int  # followed by two addresses, and then the sizes in the file and in memory
    section_address: int  # followed by the offset and the size


_LAYOUTS = {1: _Layout("I", 28, 32, 42, 4, 12), 2: _Layout("Q", 32, 40, 54, 8, 16)}


def fill_last_segment(linked: bytes, output: BinaryIO, write: Callable[[], None]) -> None:
    """Copies the library to `output`, with what `write` adds there as its last segment.

    That segment must hold a single section, and start on a page.
    The table of sections stays at the end of the file.
    """
    image, at = bytearray(linked), _LAYOUTS[linked[4]]

    def words(place: int, count: int) -> tuple[int, ...]:
        return struct.unpack_from(f"<{count}{at.word}", image, place)

    def set_words(place: int, *values: int) -> None:
        struct.pack_into(f"<{len(values)}{at.word}", image, place, *values)

    (segments,), (sections,) = words(at.segment_table, 1), words(at.section_table, 1)
    segment_size, segment_count, section_size, _ = struct.unpack_from("<4H", image, at.table_sizes)
    places = range(segments, segments + segment_count * segment_size, segment_size)
    segment = max(p for p in places if image[p : p + 4] == struct.pack("<I", _PT_LOAD))
    _, address, physical = words(segment + at.segment_offset, 3)
    (page,) = words(segment + segment_size - struct.calcsize(at.word), 1)

    start = output.seek(sections + -sections % page)
    write()
    size = output.tell() - start
    set_words(segment + at.segment_offset, start, address, physical, size, size)
    for section in range(sections + at.section_address, len(image), section_size):
        if words(section, 1) == (address,):
            set_words(section, address, start, size)
    set_words(at.section_table, output.seek(start + size + -size % 8))
    output.write(image[sections:])
    output.seek(0)
    output.write(image[:sections])
