"""The files that go beside model.so, with which C, CMake, Java and Python use it."""

from pathlib import Path
from typing import Any

from tunefleet.compiler.link.header import header_text, library_name
from tunefleet.compiler.link.java import class_name, java_text
from tunefleet.runtime import model as wrapper

HEADER, WRAPPER = "model.h", "model.py"

_CMAKE = """\
# Made by tunefleet.
#
#   find_package({name} REQUIRED PATHS <this folder> NO_CMAKE_FIND_ROOT_PATH)
#   target_link_libraries(<program> PRIVATE {name}::model)
#   install(IMPORTED_RUNTIME_ARTIFACTS {name}::model)

if(NOT TARGET {name}::model)
  # Under this name a program finds it by its search path, so both can be moved.
  set(_library "${{CMAKE_BINARY_DIR}}/{name}/lib{library}.so")
  configure_file("${{CMAKE_CURRENT_LIST_DIR}}/model.so" "${{_library}}" COPYONLY)
  add_library({name}::model SHARED IMPORTED)
  set_target_properties({name}::model PROPERTIES
    IMPORTED_LOCATION "${{_library}}"
    {soname}
    INTERFACE_INCLUDE_DIRECTORIES "${{CMAKE_CURRENT_LIST_DIR}}")
  unset(_library)
endif()
"""


def named_files(name: str) -> tuple[str, str]:
    """Those whose names follow the model's: CMake's package file, and the Java class."""
    return f"{name.lower()}-config.cmake", f"{class_name(name)}.java"


def companion_files(description: dict[str, Any]) -> dict[str, bytes]:
    name, library = description["name"], library_name(description["name"])
    soname = (
        f"IMPORTED_SONAME lib{library}.so" if description["android"] else "IMPORTED_NO_SONAME ON"
    )
    package, java = named_files(name)
    return {
        HEADER: header_text(description).encode(),
        WRAPPER: Path(wrapper.__file__).read_bytes(),
        package: _CMAKE.format(name=name, library=library, soname=soname).encode(),
        java: java_text(description).encode(),
    }
