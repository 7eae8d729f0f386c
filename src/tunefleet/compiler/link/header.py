"""Writes model.h."""

import json
from typing import Any

from tunefleet.core.tensors import TensorType, shape_text

_TEMPLATE = """\
/* Made by tunefleet. Link with model.so ({architecture}, {place}). */
#ifndef TUNEFLEET_MODEL_H
#define TUNEFLEET_MODEL_H

{edges}
#ifdef __cplusplus
extern "C" {{
#endif

/* Takes one dense, row-major buffer for each input and output, in the order above.
 * Returns 0, or -1 if the run failed. Calls from several threads take turns. */
int tunefleet_run(const void *const *inputs, void *const *outputs);
/* Why the last run failed. The text lasts until the next. */
const char *tunefleet_error(void);
/* Which of the machine's GPUs later runs use. The default is 0. */
void tunefleet_use_gpu(unsigned number);

#ifdef __cplusplus
}}
#endif
#endif
"""


def header_text(description: dict[str, Any]) -> str:
    lines = []
    for side in ("input", "output"):
        entries, prefix = description[f"{side}s"], f"TUNEFLEET_{side.upper()}"
        kinds = [TensorType(tuple(entry["shape"]), entry["dtype"]) for entry in entries]
        for index, (entry, kind) in enumerate(zip(entries, kinds, strict=True)):
            name = json.dumps(entry["name"]).replace("*", r"\u002a")  # it must not end the comment
            lines.append(
                f"/* {side}s[{index}] is {name}: {kind.dtype}, {shape_text(kind.shape)} */"
            )
        sizes = ", ".join(str(kind.nbytes) for kind in kinds)
        lines += [f"#define {prefix}_COUNT {len(kinds)}", f"#define {prefix}_BYTES {{{sizes}}}", ""]
    place, threads = description["backend"], description["threads"]
    if place == "cpu":
        place = "1 thread" if threads == 1 else f"up to {threads} threads"
    return _TEMPLATE.format(place=place, edges="\n".join(lines), **description)
